"""Findings that are no faults: the sizes that stages chose, mixes, and what was left out."""

from __future__ import annotations

from collections.abc import Iterator

from instrument.base.sizes import SIZING, STAYS, Why, largest
from instrument.base.topology import MIX, SKIPPED, UNEVEN
from instrument.diagnosis.findings import Finding
from instrument.diagnosis.tallied import kept, named, sites_of
from instrument.reading.catalog import SiteSummary

_REASONS: dict[int, str] = {
    Why.STARTING: "it has not run for long enough to choose",
    Why.WAITING: "its consumer was waiting, and it was still growing",
    Why.FED: "that keeps up with its consumer",
    Why.CORES: "its share of the cores is in full use",
    Why.GIL: "more threads gained nothing, as its work holds the GIL",
    Why.NO_GAIN: "more gained nothing",
    Why.MEMORY: "its share of the memory allows no more",
    Why.MOST: "that is the most that it takes",
    Why.BURSTS: "its items come or go in bursts",
    Why.SLOW_SOURCE: "its source is too slow to fill a larger one",
    Why.CHEAP: "workers would cost more than the loading does",
    Why.IN_PROCESS: "steps were faster without them",
    Why.SHARES: "its pipe runs as that many shares or a multiple of it",
    Why.ONE_STREAM: "its dataset does not divide itself by get_worker_info()",
}


def findings_of(root: SiteSummary) -> Iterator[Finding]:
    for site in sites_of(root):
        yield from (*_size(site), *_skipped(site), *_uneven(site), *_mix(site))


def reason_of(site: SiteSummary) -> str | None:
    """Why a self-sizing stage has its size."""
    why = largest(numbers for _, numbers in kept([site], SIZING))[2]
    return _note(site, STAYS) if why == Why.UNSAFE else _REASONS.get(why)


def is_given(site: SiteSummary) -> bool:
    """The program has set the number of its workers."""
    return largest(numbers for _, numbers in kept([site], SIZING))[2] == Why.GIVEN


def _note(site: SiteSummary, name: str) -> str | None:
    tallies = (each for p, _ in site.by_process for _, each in p.tallies.beginning(site.key, name))
    return next((each.note for each in tallies if each.note), None)


def _size(site: SiteSummary) -> Iterator[Finding]:
    definition, rows = site.definition, [numbers for _, numbers in kept([site], SIZING)]
    if not (definition.auto and rows and (reason := reason_of(site))):
        return
    workers, buffer, why = largest(rows)
    if not (workers or buffer or why):  # it has chosen nothing yet
        return
    one, many = ("process", "processes") if definition.processes else ("thread", "threads")
    chosen = f"{workers} {many if workers > 1 else one}" if workers else "no workers"
    if definition.queue == "prefetch":
        chosen = f"a buffer of {buffer}"
    yield Finding("auto_size", f"{site.name} chose {chosen}: {reason}.")


def _skipped(site: SiteSummary) -> Iterator[Finding]:
    if count := sum(numbers[0] for _, numbers in kept([site], SKIPPED)):
        key = _note(site, SKIPPED)
        yield Finding(
            "skipped_errors",
            f"{site.name} passed over {count:,} sample{'s' * (count > 1)} that failed"
            f"{f', such as {key}' if key else ''}. The log has each with its error.",
        )


def _uneven(site: SiteSummary) -> Iterator[Finding]:
    rows = [numbers for _, numbers in kept([site], UNEVEN) if len(numbers) > 2]
    dropped, padded, uncounted = (sum(row[at] for row in rows) for at in range(3))
    if dropped:
        yield Finding(
            "evened_ranks",
            f"So that all ranks stop together, {site.name} dropped {'at least ' * bool(uncounted)}"
            f'{_batches(dropped)}. datapipes.DataLoader(uneven="pad") loses none.',
        )
    if padded:
        text = f"So that all ranks take the same steps, {site.name} padded with {_batches(padded)}."
        yield Finding("evened_ranks", text)


def _mix(site: SiteSummary) -> Iterator[Finding]:
    rows = [(int(n), row) for _, n, row in named([site], MIX) if n.isdecimal() and len(row) > 2]
    sources = range(len({n for n, _ in rows}))
    items, sizes = ([sum(row[at] for n, row in rows if n == s) for s in sources] for at in (0, 1))
    if sum(items) and len(sources) > 1:
        text = f"The sources of {site.name} gave {_shares(items)} of its {sum(items):,} items"
        if sum(sizes):
            what = "size" if any(row[2] for _, row in rows) else "length"
            text += f", and {_shares(sizes)} of their {what}"
        yield Finding("mix", f"{text}.")


def _shares(amounts: list[int]) -> str:
    *others, last = (f"{each / sum(amounts):.0%}" for each in amounts)
    return f"{', '.join(others)} and {last}"


def _batches(count: int) -> str:
    return f"{count:,} batch{'es' * (count > 1)}"
