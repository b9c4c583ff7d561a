"""Where a loader stands, and that as a state. docs/resuming.md describes the format."""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass, field
from typing import Any

from datapipes.core.pipe import pipes_of
from datapipes.epoch import jobs
from datapipes.loaders import turns
from datapipes.loading import carried, orders, pieces
from datapipes.loading.samplers import Taken
from datapipes.resuming import description
from instrument.adapters.dataloader.description import index_sampler
from instrument.base.topology import Share

INDICES, PIPE, STREAM = "a map-style dataset", "a pipe", "a stream"


@dataclass
class Ledger:
    """Of the latest pass, or of the one that a state says is to come."""

    kind: str = ""
    is_under_way: bool = False
    is_loaded: bool = False  # and the pass has not begun
    has_other_ranks: bool = False  # than its state
    is_resized: bool = False  # its ranks or its batch size have changed
    is_checked: bool = True  # a stream must begin as it did
    has_gaps: bool = False  # batches have been given ahead of an earlier one
    steps: int = 0
    left: int | None = None  # batches, when the pass began
    passes: int = 0  # that all ranks have made
    seed: int = 0
    told: int = 0  # the epoch that this is, as far as `set_epoch` goes
    in_shares: bool = False
    mark: Any = None  # a `Taken`, the pieces, or a stream's count and checks
    counts: dict[str, Any] = field(default_factory=dict)  # what later epochs go by


def kind_of(loader: Any) -> str:
    return INDICES if not loader._is_iterable else STREAM if loader._division() is None else PIPE


def rank_of(loader: Any) -> Share:
    declared = None if loader._is_iterable else orders.share_of(index_sampler(loader))
    return declared or jobs.current().rank


def described(loader: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"the dataset": kind_of(loader), "seed": loader._own.seed}
    sampler, dataset = None if loader._is_iterable else index_sampler(loader), loader.dataset
    batcher: Any = sampler if orders.is_a(sampler, "BatchSampler") else loader
    if (division := loader._division()) is not None:
        batcher, dataset = division.batcher_in(loader), division.head
        found["pipeline"] = description.of_pipeline(dataset)
        found["the last maps"] = description.of_maps([*division.maps, *division.batch_maps])
    elif sampler is not None:
        inner = orders.inner_of(sampler)
        found["the sampler"] = type(inner).__name__
        found["the number of samples"] = len(dataset) if hasattr(dataset, "__len__") else None
        if orders.share_of(sampler):
            found["the sampler's settings"] = [inner.seed, inner.shuffle, inner.drop_last]
    elif roots := pipes_of(dataset):
        found["pipeline"] = description.of_pipeline(roots[0])
    return found | {"batch_size": batcher.batch_size}


def counts_of(loader: Any) -> dict[str, Any]:
    lasting, is_iterable = loader._run.counts.lasting, loader._is_iterable
    return {
        "epochs": lasting.epochs,
        "number": lasting.number,
        "seed": lasting.seed,
        "generator": orders.state_of(loader.generator),
        "sampler": None if is_iterable else orders.found_by(orders.inner_of(index_sampler(loader))),
        "seeds": [each.to_state() for each in turns.seeds_in(loader)] * is_iterable,
        "carried": _carried(loader),
    }


def _carried(loader: Any) -> Any:
    if (division := loader._division()) is None:
        return None
    return carried.of(division.head, has_run=bool(loader._run.counts.lasting.epochs))


def restore(loader: Any, ledger: Ledger) -> None:
    """Before a pass that is under way, they are as they were when it began."""
    lasting, counts = loader._run.counts.lasting, ledger.counts
    lasting.epochs, lasting.number = counts["epochs"], counts["number"]
    lasting.seed = counts["seed"]
    if counts["generator"] is not None:
        orders.set_state(loader.generator, counts["generator"])
    if counts["sampler"] is not None:
        orders.restore(orders.inner_of(index_sampler(loader)), counts["sampler"])
    if loader._is_iterable:
        for seeds, state in zip(turns.seeds_in(loader), counts["seeds"], strict=False):
            seeds.load(state)
    if ledger.kind == PIPE and not (ledger.is_under_way and ledger.mark):  # or its pieces have it
        carried.restore(loader._division().head, counts["carried"], ledger.has_other_ranks)


def entry_of(loader: Any, ledger: Ledger) -> dict[str, Any]:
    """This rank's part of a state."""
    run, rank, mark = loader._run, rank_of(loader), ledger.mark
    run.description = run.description or json.dumps(described(loader))
    if not ledger.is_under_way:
        mark = None
    elif ledger.kind == PIPE:
        mark = [pieces.to_plain(each) for each in mark]
    elif ledger.kind == INDICES:
        mark = mark._asdict() | {"used": _used(index_sampler(loader), mark)}
    counts = ledger.counts if ledger.is_under_way or ledger.is_loaded else counts_of(loader)
    if mark == [] and not ledger.is_loaded:  # the pipe has ended, and no piece will run it again
        counts = counts | {"carried": _carried(loader)}
    entry = {
        name: getattr(ledger, name) for name in ("steps", "passes", "seed", "told", "has_gaps")
    }
    return copy.deepcopy(
        entry
        | {"rank": rank.number, "ranks": rank.total, "loader": run.description}
        | {"counts": counts}
        | {"in_shares": ledger.in_shares, "progress": mark}
    )


def _used(sampler: Any, taken: Taken) -> int | None:
    """How many of its indices all ranks of a DistributedSampler have given."""
    if not orders.is_a(inner := orders.inner_of(sampler), "DistributedSampler"):
        return None
    if not taken.is_dealt:
        return int(taken.indices * inner.num_replicas)
    bounds, lead = orders.bounds(sampler, taken.lead or 0), taken.lead or 0
    return int(lead + bounds[min(taken.batches, len(bounds) - 1)] * inner.num_replicas)
