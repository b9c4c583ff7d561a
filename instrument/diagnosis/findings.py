"""What is worth knowing about a loop beside its verdict."""

from __future__ import annotations

from collections.abc import Iterator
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
AFFECTS = dict.fromkeys(_WRONG_DATA, "data") | dict.fromkeys(_MEMORY, "memory")


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    step: int | None = None
    affects: str = field(init=False)  # "data", "memory" or "speed"

    def __post_init__(self) -> None:
        object.__setattr__(self, "affects", AFFECTS.get(self.kind, "speed"))


def findings_of(loop: Judged) -> list[Finding]:
    over_time = (_slow_first_pass, _slowdown) if loop.scope.during == ALWAYS else ()
    return [each for find in (*over_time, _wrapped, _busy_host, _gpu) for each in find(loop)]


def is_first_pass_only(loop: Judged) -> bool:
    """The first pass is slow, and for a cause that the later ones do not have."""
    if loop.later_passes is None or not any(_slow_first_pass(loop)):
        return False
    return Judged(loop.later_passes, loop.root.key, 1.0).cause != loop.cause


def _slow_first_pass(loop: Judged) -> Iterator[Finding]:
    if loop.later_passes is None:
        return
    later = loop.later_passes.during
    first = windows.stretch(loop.root, 0, later.start)
    rest = windows.stretch(loop.root, later.start, later.stop)
    if trends.waits_longer(first, rest):
        only = "Only the" if rest.wait_fraction <= thresholds.STARVED_ABOVE else "The"
        yield Finding(
            "slow_first_pass",
            f"{only} first epoch is slow: it waited {first.wait_fraction:.0%} of its time"
            f"{_for_what(loop, 0, later.start)}, and the later ones {rest.wait_fraction:.0%}. "
            "A cache that starts cold looks like this.",
        )


def _slowdown(loop: Judged) -> Iterator[Finding]:
    lanes = list(loop.measured.flow.lane.walk())
    cuts = windows.windows(loop.scope, loop.root, windows.fewest_steps(max(n for _, n in lanes)))
    if any(_slow_first_pass(loop)):
        cuts = [cut for cut in cuts if cut.epoch]
    stretches = [windows.stretch(loop.root, cut.start_ns, cut.end_ns) for cut in cuts]
    buffered = sum(lane.buffer / lane.demand for lane, _ in lanes if lane.demand)
    onset = trends.slowdown(stretches, buffered)
    if onset is None:
        return
    before = trends.Stretch.joined(stretches[: onset.window])
    after = trends.Stretch.joined(stretches[onset.window + 1 :])
    step = cuts[onset.window].first_step + onset.offset
    cause = _for_what(loop, cuts[onset.window + 1].start_ns, cuts[-1].end_ns)
    yield Finding(
        "slowdown",
        f"Loading slowed down at about step {step:,}: since then a step has waited "
        f"{duration(after.wait_a_step)}{cause}, and before that {duration(before.wait_a_step)}.",
        step,
    )


def _for_what(loop: Judged, start_ns: int, end_ns: int) -> str:
    cause = Judged(loop.scope.between(start_ns, end_ns), loop.root.key).cause
    return "" if cause is None else f", mostly for {wording.name_of(cause, loop)}"


def _wrapped(loop: Judged) -> Iterator[Finding]:
    for wrapper in loop.measured.wrappers:
        share = wrapper.ns / (loop.total_ns or 1)
        if share > thresholds.NOTABLE and not wrapper.is_loading:
            yield Finding(
                "wrapped",
                f"{share:.0%} of the time is in {wording.placed(wrapper.site)}, around the loader. "
                "That may be loading or the loop's own work, and does not count as waiting. If it "
                f"is loading, loop over {wording.iterate_line(wrapper.site)}.",
            )
    thread = loop.root.part("thread")
    if loop.lacks == "consumer" and thread is not None:
        yield Finding(
            "wrapped",
            f"{wording.placed(thread)} reads {loop.root.name} on a thread, and hands the items on "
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
