"""Findings about the workers' copies of a dataset: what they miss, and what they still share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from instrument.diagnosis.findings import Finding
from instrument.diagnosis.tallied import loaders_of, named, sites_of
from instrument.reading import tallies
from instrument.reading.catalog import SiteSummary

MOST_PATHS = 3


def findings_of(root: SiteSummary) -> Iterator[Finding]:
    for loader in loaders_of(root):
        within = [site for site in sites_of(loader) if site.definition.queue != "loader"]
        yield from _stale_dataset(loader, within)
        yield from _shared_descriptor(within)


def _stale_dataset(loader: SiteSummary, within: list[SiteSummary]) -> Iterator[Finding]:
    in_workers = {(p.rank, path): n[0] for p, path, n in named(within, tallies.CHANGED)}
    stale = {
        path: epoch
        for process, path, (epoch, *_) in named([loader], tallies.CHANGED)
        # A worker has looked in that epoch or later, and has not found it changed.
        if path and in_workers.get((process.rank, ""), -1) >= epoch
        if (process.rank, path) not in in_workers
    }
    if stale:
        yield Finding(
            "stale_dataset",
            f"The program changed {_listed(list(stale))} between epochs, first before epoch "
            f"{min(stale.values()) + 1}, and the persistent workers never saw that: they go on "
            "with the copy that they began with. Set persistent_workers=False, or keep the value "
            "in shared memory, as in torch.tensor(0).share_memory_(), and change it in place.",
        )


def _shared_descriptor(within: list[SiteSummary]) -> Iterator[Finding]:
    users: dict[tuple[int | None, str, int], set[int | None]] = defaultdict(set)
    for process, path, (is_a_connection, *_) in named(within, tallies.DESCRIPTOR):
        users[process.rank, path, is_a_connection].add(process.worker)
    for is_a_connection, (how, harm, other) in enumerate(_HANDLES):
        paths = [
            key[1] for key, each in users.items() if key[2] == is_a_connection and len(each) > 1
        ]
        if paths:
            yield Finding(
                "shared_descriptor",
                f"The workers {how} {_listed(paths)}, which was open before they were forked. "
                f"{harm}, so some samples hold another's data, with no error. Open it in each "
                f"worker, in worker_init_fn or on first use{other}.",
            )


_HANDLES = (
    (
        "seek and read through",
        "They share its offset, and one's seek moves another's read",
        ", or read with os.pread or a memory map",
    ),
    ("all talk through the connection", "One can get the reply that was meant for another", ""),
)


def _listed(paths: list[str]) -> str:
    paths = list(dict.fromkeys(each.removesuffix(".__code__") for each in paths))
    more = f" and {len(paths) - MOST_PATHS} more" * (len(paths) > MOST_PATHS)
    return ", ".join(paths[:MOST_PATHS]) + more
