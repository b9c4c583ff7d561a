"""Findings about epochs and workers that repeat what should differ: orders and random numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from instrument.diagnosis import symptoms
from instrument.diagnosis.findings import Finding
from instrument.diagnosis.tallied import kept, loaders_of, named, sites_of
from instrument.reading import tallies
from instrument.reading.catalog import SiteSummary
from instrument.reading.tallies import Repeats


def findings_of(root: SiteSummary, is_training: bool) -> Iterator[Finding]:
    """An evaluation may well be the same each time."""
    for loader in loaders_of(root) if is_training else ():
        if finding := next(_same_order(loader), None):
            yield finding
    yield from _same_random(root)


def _same_order(loader: SiteSummary) -> Iterator[Finding]:
    within = [site for site in sites_of(loader) if site.definition.queue != "loader"]
    for process, numbers in kept([loader], tallies.ORDER):
        epochs = Repeats(*numbers[:4])
        if symptoms.repeats_itself(epochs):
            sampler = loader.part("sampler")
            yield Finding(
                "same_order",
                f"{sampler.name if sampler else 'The sampler'} shuffles, but {_count(epochs)} "
                "began with the same indices in the same order. Call sampler.set_epoch(epoch) "
                "before each epoch if it has that method, and set seeds only once, before the "
                "first.",
            )
        if epochs.passes < 2:
            continue
        for other, numbers in kept(within, tallies.ORDER):
            stream = Repeats(*numbers[:4])
            if other.rank == process.rank and symptoms.repeats_itself(stream):
                yield Finding(
                    "same_order",
                    f"{loader.definition.dataset} shuffles, but {_count(stream)} began with the "
                    "same samples in the same order. Call its set_epoch(epoch) before each epoch, "
                    "or put the epoch into its seed. Workers change only their own copies of a "
                    "dataset, so the training process has to count.",
                )
        for other, name, numbers in named(within, tallies.DRAWS):
            states = [each for each in numbers if each]
            if other.rank == process.rank and len(states) > 1 and len(set(states)) == 1:
                yield Finding(
                    "same_order",
                    f"{len(states)} epochs began with the same state of the random generator "
                    f"{name}, and so have the same augmentations. Set its seed only once, before "
                    "the first epoch, or put the epoch into the seed.",
                )


def _count(repeats: Repeats) -> str:
    if repeats.alike < repeats.passes:
        return f"the last {repeats.alike:,} of {repeats.passes:,} epochs"
    return "both epochs" if repeats.passes == 2 else f"all {repeats.passes:,} epochs"


def _same_random(root: SiteSummary) -> Iterator[Finding]:
    states: dict[tuple[str, int | None], dict[int, list[int]]] = defaultdict(dict)
    for process, name, numbers in named(sites_of(root), tallies.RANDOM):
        states[name, process.rank][process.worker or 0] = [n for n in numbers if n]
    for (name, _), workers in states.items():
        firsts = [state for epochs in workers.values() for state in epochs[:1]]
        alike = ["workers"] * (len(set(firsts)) < len(firsts))
        alike += ["epochs"] * all(len(set(epochs)) < len(epochs) for epochs in workers.values())
        if alike:
            yield Finding(
                "same_random",
                f"{' and '.join(alike).capitalize()} begin with the same state of the random "
                f"generator {name}, and so draw the same numbers. Unless that is meant, seed it in "
                "worker_init_fn from get_worker_info().seed, which differs in each.",
            )
