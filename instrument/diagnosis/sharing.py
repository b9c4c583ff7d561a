"""Findings about how workers and ranks divide an epoch."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from instrument.base.text import duration
from instrument.diagnosis import coverage, symptoms, thresholds
from instrument.diagnosis.coverage import Pooled
from instrument.diagnosis.findings import Finding
from instrument.diagnosis.tallied import kept, loaders_of, named, sites_of
from instrument.reading import tallies
from instrument.reading.catalog import SiteSummary
from instrument.reading.counters import Counters
from instrument.reading.tallies import Counted, RankShare, Repeats, Samples, Stall

Group = dict[int, list[int]]  # digests, by worker or by rank


def findings_of(root: SiteSummary, purpose: str | None) -> Iterator[Finding]:
    yield from _uneven_ranks(root)
    shares = {p.rank or 0: RankShare(*n[:3]) for p, n in kept(sites_of(root), tallies.SHARE)}
    twins = _twins(shares)
    # Each rank may well evaluate on all samples.
    compares_ranks = purpose not in ("validation", "inference")
    missing = [each for loader in loaders_of(root) for each in _indices(loader, shares, twins)]
    duplicates = list(_duplicates(root, twins, compares_ranks and not missing))
    yield from missing + duplicates
    for loader in () if missing or duplicates else loaders_of(root):
        yield from _samples(loader, twins, compares_ranks)


def _twins(shares: dict[int, RankShare]) -> set[int]:
    """The ranks that are meant to read what a lower one reads, or may be."""
    first = {share.number: rank for rank, share in sorted(shares.items(), reverse=True)}
    return {r for r, share in shares.items() if share.has_twins and first[share.number] != r}


def _duplicates(root: SiteSummary, twins: set[int], compares_ranks: bool) -> Iterator[Finding]:
    for site in sites_of(root):
        passes: dict[tuple[int | None, int], Group] = defaultdict(dict)
        for process, numbers in kept([site], tallies.SAMPLES):
            samples = Samples.of(numbers)
            passes[process.rank, samples.pass_id][process.worker or 0] = samples.digests
        ranks: Group = {}
        for (rank, _), workers in passes.items():
            pooled = [each for digests in workers.values() for each in digests]
            # A sample that two workers repeat is no sign of chance.
            ranks.setdefault(rank or 0, list(set(pooled)) if _overlap(workers) else pooled)
        if evidence := next(filter(None, map(_overlap, passes.values())), None):
            yield Finding(
                "duplicates",
                f"Workers yield the same samples: workers {evidence}. Give each its own share, "
                "by get_worker_info() in the dataset's __iter__ or with .sharding_filter().",
            )
        ranks = {rank: digests for rank, digests in ranks.items() if rank not in twins}
        if compares_ranks and not _are_grouped(ranks) and (evidence := _overlap(ranks)):
            yield Finding(
                "duplicates",
                f"Ranks yield the same samples: ranks {evidence}. Unless that is meant, give each "
                "its own share, with a DistributedSampler, by its rank or with .sharding_filter().",
            )


def _overlap(group: Group) -> str | None:
    """Among many, some neighbours may well have drawn the same shard. Most of them must agree."""
    pairs = list(itertools.pairwise(sorted(group)))
    shared = {
        pair: count
        for pair in pairs
        if (count := symptoms.in_common(*map(group.__getitem__, pair)))
    }
    if not shared or len(shared) < thresholds.MOSTLY * len(pairs):
        return None
    (one, other), count = next(iter(shared.items()))
    seen = min(len(group[one]), len(group[other]))
    return f"{one} and {other} have {count} of their first {seen} in common"


def _are_grouped(ranks: Group) -> bool:
    """Equal runs of ranks read the same, and the runs differ: that is how models are divided."""
    digests = [ranks[rank] for rank in sorted(ranks)]
    ends = [
        at for at in range(1, len(digests)) if not symptoms.in_common(*digests[at - 1 : at + 1])
    ]
    return bool(ends) and [*ends, len(digests)] == list(range(ends[0], len(digests) + 1, ends[0]))


def _are_in_one_epoch(loader: SiteSummary) -> bool:
    """A rank that has made a pass of its own numbers its epochs differently."""
    return len({Repeats(*n[:4]).passes for _, n in kept([loader], tallies.ORDER)}) <= 1


def _indices(
    loader: SiteSummary, shares: dict[int, RankShare], twins: set[int]
) -> Iterator[Finding]:
    epochs: dict[str, dict[int, Counted]] = defaultdict(dict)
    for process, epoch, numbers in named([loader], tallies.INDICES):
        epochs[epoch][process.rank or 0] = Counted.of(numbers)
    everyone = max((each.ranks for each in shares.values()), default=0)
    for epoch, ranks in sorted(epochs.items()) if _are_in_one_epoch(loader) else ():
        readers = [each for rank, each in ranks.items() if rank not in twins]
        if len(ranks) != everyone or len(readers) < 2 or not epoch.isdecimal():
            continue
        if (missed := coverage.missed_indices(readers)) is not None:
            yield Finding(
                "coverage",
                f"In epoch {int(epoch) + 1}, the {len(ranks)} ranks together missed about "
                f"{missed:.0%} of the dataset's indices, and read others more than once. They must "
                "all shuffle alike before they divide the indices: give the sampler the same seed "
                "and epoch on every rank, and the rank in the whole job, not the local one.",
            )
            return


def _samples(loader: SiteSummary, twins: set[int], compares_ranks: bool) -> Iterator[Finding]:
    within = [site for site in sites_of(loader) if site.definition.queue != "loader"]
    ranks: dict[int, list[Counted]] = defaultdict(list)
    for process, numbers in kept(within, tallies.CONTENTS):
        if process.rank not in twins:
            ranks[process.rank or 0].append(Counted.of(numbers))
    groups = [("workers", each) for each in ranks.values() if loader.definition.iterable]
    # A map-style dataset's indices are counted unless its sampler draws them.
    is_drawn = not loader.definition.iterable and not any(named([loader], tallies.INDICES))
    if compares_ranks and len(ranks) > 1 and not is_drawn and _are_in_one_epoch(loader):
        groups.append(("ranks", list(itertools.chain(*ranks.values()))))
    for who, readers in groups:
        share, items = coverage.repeated_samples(readers), sum(each.items for each in readers)
        if share is not None and not (who == "ranks" and _is_by_design(loader, readers)):
            yield Finding(
                "coverage",
                f"About {share:.0%} of the first {items:,} "
                f"samples of the first epoch were repeats: several {who} gave the same ones, "
                "though none gave one twice. Give each its own share: shuffle with the same seed "
                f"in all {who}, and divide the files or indices after that.",
            )
            return


def _is_by_design(loader: SiteSummary, readers: list[Counted]) -> bool:
    """Ranks that divide a dataset's indices have been judged by those."""
    indices = [Counted.of(n) for _, n in kept([loader], f"{tallies.INDICES}0")]
    if indices and any(each.items < thresholds.SPARSE_INDICES * each.highest for each in indices):
        return True
    pooled = Pooled.of(indices or readers)
    size = 1 + max((each.highest for each in indices), default=0)
    return coverage.are_twins(indices or readers) or abs(pooled.items - size) <= pooled.padding


def _uneven_ranks(root: SiteSummary) -> Iterator[Finding]:
    sums = {p.rank: totals.sums for p, totals in root.by_process if p.worker is None}
    for process, numbers in kept([root], tallies.STALL):
        stall, own = Stall(*numbers[:2]), sums.get(process.rank)
        if own is None or not any(stall):
            continue
        for rank, other in sums.items():
            if other.exhausted > own.exhausted and _batches(other) < _batches(own):
                outcome = "failed in a collective" if stall.has_failed else "was stuck in that step"
                waited = f" {'after' if stall.has_failed else 'for'} {duration(stall.ns)}" * bool(
                    stall.ns
                )
                yield Finding(
                    "uneven_ranks",
                    f"Rank {rank}'s loader ended after {_batches(other):,} batches, while rank "
                    f"{process.rank} went on to batch {_batches(own):,} and "
                    f"{outcome}{waited}. Ranks that train together must "
                    "end an epoch together: give each as many batches, agree on the end with "
                    ".fullsync(), or train within DistributedDataParallel's join().",
                )
                return


def _batches(sums: Counters) -> int:
    return sums.first_steps + sums.steps
