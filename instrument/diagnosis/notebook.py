"""A diagnosis as a notebook shows it: no script, and colours that suit a light or a dark page."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from instrument.base.text import printable
from instrument.diagnosis import report
from instrument.diagnosis.results import Diagnosis, Loop
from instrument.diagnosis.stage_table import stage_table

_TONES = {True: "#d9503f", False: "#2e9e66", None: "#808a99"}
_TEXT = "margin:2px 0;white-space:pre-wrap;overflow-wrap:anywhere"


class ShownDiagnosis(Diagnosis):
    def _repr_html_(self) -> str:
        loops = self.loops[: report.MOST_LOOPS] or [self]
        wrong = [f"<b>{line}</b>" for line in map(_text, report.wrong_data(self))]
        shared = list(map(_text, report.shared_findings(self)))
        sections = [self._section(loop, named=len(loops) > 1) for loop in loops]
        return "".join([_card(_lines(wrong), True), *sections, _card(_lines(shared), None)])

    def _section(self, loop: Loop, named: bool) -> str:
        tone = _TONES[loop.starved]
        verdict, _, details = report.headline(loop, self.dropped).partition("   ")
        parts = [f'<p style="{_TEXT};opacity:.7">{_text(loop.title or "")}</p>'] * named
        parts += [f'<p style="{_TEXT}"><b style="color:{tone}">{verdict}</b> {details}</p>']
        if loop.wait_fraction is not None:
            bar = f'<div style="height:6px;width:{loop.wait_fraction:.0%};background:{tone}"></div>'
            parts += [f'<div style="max-width:480px;margin:6px 0;background:#8884">{bar}</div>']
        parts += _lines(map(_text, report.advice(loop) + report.own_findings(self, loop)))
        if table := escape(stage_table(loop, set())):
            parts += [f'<pre style="margin:8px 0;overflow-x:auto;white-space:pre">{table}</pre>']
        return _card(parts, loop.starved)


def _card(parts: list[str], is_bad: bool | None) -> str:
    # The classes keep a notebook from reading a name between dollar signs as a formula.
    style = f"margin:8px 0;padding-left:12px;border-left:3px solid {_TONES[is_bad]}"
    inner = "".join(parts)
    return inner and f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{inner}</div>'


def _lines(lines: Iterable[str]) -> list[str]:
    return [f'<p style="{_TEXT}">{line}</p>' for line in lines]


def _text(text: str) -> str:
    return escape(printable(text))
