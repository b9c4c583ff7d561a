"""A diagnosis as a notebook shows it: no script, and colours that suit a light or a dark page."""

from __future__ import annotations

from html import escape

from instrument.base.text import printable
from instrument.diagnosis import report
from instrument.diagnosis.results import Diagnosis, Loop

_TONES = {True: "#d9503f", False: "#2e9e66", None: "#808a99"}
_TEXT = "margin:2px 0;white-space:pre-wrap;overflow-wrap:anywhere"


class ShownDiagnosis(Diagnosis):
    def _repr_html_(self) -> str:
        loops = self.loops[: report.MOST_LOOPS] or [self]
        return "".join(self._section(loop, named=len(loops) > 1) for loop in loops)

    def _section(self, loop: Loop, named: bool) -> str:
        tone = _TONES[loop.starved]
        verdict, _, details = report.headline(loop, self.dropped).partition("   ")
        parts = [f'<p style="{_TEXT};opacity:.7">{_text(loop.title or "")}</p>'] * named
        parts += [f'<p style="{_TEXT}"><b style="color:{tone}">{verdict}</b> {details}</p>']
        if loop.wait_fraction is not None:
            bar = f'<div style="height:6px;width:{loop.wait_fraction:.0%};background:{tone}"></div>'
            parts += [f'<div style="max-width:480px;margin:6px 0;background:#8884">{bar}</div>']
        parts += [f'<p style="{_TEXT}">{_text(line)}</p>' for line in report.advice(loop)]
        if loop.root is not None:
            table = escape(report.stage_table(loop, [loop.root], set()))
            parts += [f'<pre style="margin:8px 0;overflow-x:auto;white-space:pre">{table}</pre>']
        # The classes keep a notebook from reading a name between dollar signs as a formula.
        style = f"margin:8px 0;padding-left:12px;border-left:3px solid {tone}"
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'


def _text(text: str) -> str:
    return escape(printable(text))
