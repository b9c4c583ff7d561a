"""What is worth knowing about a loop beside its verdict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from instrument.base.text import duration
from instrument.diagnosis import thresholds, trends, windows, wording
from instrument.diagnosis.scope import ALWAYS
from instrument.diagnosis.verdict import Judged

_WRONG_DATA = (
    *("same_order", "stale_dataset", "shared_descriptor", "uneven_ranks", "coverage"),
    *("duplicates", "same_random"),
)
_MEMORY = "kept_batches", "memory_growth", "shared_memory"
_SPEED = (
    *("slowdown", "slow_first_pass", "wrapped", "busy_host", "gpu_unchecked", "gpu_ahead"),
    *("collective", "empty_shard", "auto_size", "gc", "oversubscribed", "skipped_batches"),
    *("skipped_errors", "evened_ranks", "mix"),
)
AFFECTS = (
    dict.fromkeys(_WRONG_DATA, "data")
    | dict.fromkeys(_MEMORY, "memory")
    | dict.fromkeys(_SPEED, "speed")
)
# Each loop has its own figures for these, but they are one fault with one fix.
_OF_THE_MACHINE = "busy_host", "oversubscribed", "shared_memory"


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    step: int | None = None
    affects: str = field(init=False)  # "data", "memory" or "speed"

    def __post_init__(self) -> None:
        object.__setattr__(self, "affects", AFFECTS.get(self.kind, "speed"))

    @property
    def identity(self) -> tuple[str, str]:
        """Findings that share it are told once."""
        return self.kind, "" if self.kind in _OF_THE_MACHINE else self.text


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Each once, and wrong data first."""
    return sorted(dict.fromkeys(findings), key=lambda each: each.affects != "data")


def findings_of(loop: Judged) -> list[Finding]:
    over_time = (_slow_first_pass, _slowdown) if loop.scope.during == ALWAYS else ()
    return [each for find in (*over_time, _wrapped, _busy_host, _gpu) for each in find(loop)]


def is_first_pass_only(loop: Judged) -> bool:
    """The first pass is slow, and the later ones are not starved."""
    return _starts_slowly(loop) and _first_and_later(loop)[1].starved is False


def _starts_slowly(loop: Judged) -> bool:
    if loop.later_passes is None:
        return False
    later = loop.later_passes.during
    first, rest = _stretch(loop, 0, later.start), _stretch(loop, later.start, later.stop)
    if not trends.waits_longer(first, rest) or not trends.only_loads_slower(first, rest):
        return False
    # Start-up may make up the difference.
    one, others = _first_and_later(loop)
    return _wait_a_step(one) > thresholds.WAITS_LONGER * _wait_a_step(others)


def _first_and_later(loop: Judged) -> tuple[Judged, Judged]:
    first, *later = windows.passes(loop.scope, loop.root)
    return (
        _part(loop, first.start_ns, first.end_ns, loop.recurring),
        _part(loop, later[0].start_ns, later[-1].end_ns, 1.0),
    )


def _wait_a_step(loop: Judged) -> float:
    return loop.wait_ns / max(1, loop.timings.steps + loop.timings.passes)


def _slow_first_pass(loop: Judged) -> Iterator[Finding]:
    if not _starts_slowly(loop):
        return
    first, later = _first_and_later(loop)
    if later.starved is False:
        text = (
            f"Only the first epoch is slow: it waited {first.wait_fraction:.0%} of its time"
            f"{_for_what(first)}, and the later ones {later.wait_fraction:.0%}."
        )
    else:
        text = (
            f"The first epoch is slower: a step waited {duration(_wait_a_step(first))}"
            f"{_for_what(first)}, and in later ones {duration(_wait_a_step(later))}"
            f"{_for_what(later) * (later.cause != first.cause)}."
        )
    yield Finding("slow_first_pass", f"{text} A cache that starts cold looks like this.")


def _slowdown(loop: Judged) -> Iterator[Finding]:
    lanes = list(loop.measured.flow.lane.walk())
    cuts = windows.windows(loop.scope, loop.root, windows.fewest_steps(max(n for _, n in lanes)))
    if _starts_slowly(loop):
        cuts = [cut for cut in cuts if cut.epoch]
    stretches = [_stretch(loop, cut.start_ns, cut.end_ns) for cut in cuts]
    buffered = sum(lane.buffer / lane.demand for lane, _ in lanes if lane.demand)
    onset = trends.slowdown(stretches, buffered)
    if onset is None:
        return
    before = trends.typical(stretches[: onset.window])
    after = trends.typical(stretches[onset.window + 1 :])
    if not trends.waits_longer(after, before):  # since where it began, it has risen only a little
        return
    step = cuts[onset.window].first_step + onset.offset
    cause = _for_what(_part(loop, cuts[onset.window + 1].start_ns, cuts[-1].end_ns, None))
    yield Finding(
        "slowdown",
        f"Loading slowed down at about step {step:,}: since then a step has waited "
        f"{duration(after.wait_a_step)}{cause}, and before that {duration(before.wait_a_step)}.",
        step,
    )


def _stretch(loop: Judged, start_ns: int, end_ns: int) -> trends.Stretch:
    return windows.stretch(loop.root, start_ns, end_ns, loop.gpu_idle)


def _part(loop: Judged, start_ns: int, end_ns: int, recurring: float | None) -> Judged:
    return Judged(loop.scope.between(start_ns, end_ns, loop.root), loop.root.key, recurring)


def _for_what(part: Judged) -> str:
    return "" if part.cause is None else f", mostly for {wording.name_of(part.cause, part)}"


def _wrapped(loop: Judged) -> Iterator[Finding]:
    for wrapper in loop.measured.wrappers:
        share = wrapper.ns / (loop.total_ns or 1)
        if share > thresholds.NOTABLE and not wrapper.is_loading:
            yield Finding(
                "wrapped",
                f"{share:.0%} of the time is in {wording.defined(wrapper.site)}, around the "
                "loader. That may be loading or the loop's own work, and does not count as "
                f"waiting. If it is loading, loop over {wording.iterate_line(wrapper.site)}.",
            )
    thread = loop.root.part("thread")
    if loop.lacks == "consumer" and thread is not None:
        yield Finding(
            "wrapped",
            f"{wording.defined(thread)} reads {loop.root.name} on a thread, and hands the items on "
            "in a way that cannot be timed. To time the loop that takes them, have it read "
            "instrument.iterate(batches).",
        )


def _busy_host(loop: Judged) -> Iterator[Finding]:
    measured = loop.measured
    if measured.cores_left is not None and not loop.lacks:
        yield Finding(
            "busy_host",
            f"The machine is busy: this loop and its workers got {measured.cores_left:.1f} of "
            f"their {measured.allowed_cores:.3g} cores, and waited for more.",
        )


def _gpu(loop: Judged) -> Iterator[Finding]:
    hidden = (1 - loop.gpu_idle) * (1 - loop.accounts.own_ns / (loop.total_ns or 1))
    if hidden > thresholds.DOES_NOTHING and loop.gpu_idle < 1 - thresholds.NOTABLE:
        yield Finding(
            "gpu_ahead",
            f"The device still had work during {1 - loop.gpu_idle:.0%} of the host's wait for "
            "data. Only the rest counts as waiting.",
        )
    elif loop.device_is_unasked and loop.starved:
        yield Finding(
            "gpu_unchecked",
            "The model's device works asynchronously, and was not asked whether it waits too. "
            "Unless each step waits for it, as loss.item() does, this wait may cost nothing.",
        )
