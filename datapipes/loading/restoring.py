"""Makes this rank's ledger of a job's state, which may be from another number of ranks."""

from __future__ import annotations

import copy
import json
from typing import Any

from datapipes.core.graph import registered, sources_first
from datapipes.epoch.upstream import RANKS, upstream_of
from datapipes.loaders import gathering
from datapipes.loading import ledgers, orders, pieces, pipes
from datapipes.loading.ledgers import INDICES, PIPE, Ledger
from datapipes.loading.pieces import Piece
from datapipes.loading.samplers import Taken
from datapipes.resuming import description
from datapipes.resuming.accepting import accepted, how_to_accept
from datapipes.resuming.demand import ResumeError
from instrument.adapters.dataloader.description import index_sampler
from instrument.base.topology import Share


def ledger_for(loader: Any, state: Any) -> Ledger:
    entries, rank = gathering.entries_of(state), ledgers.rank_of(loader)
    if any("loader" not in each for each in entries):
        raise ResumeError("this is no state of a datapipes.DataLoader")
    now = json.loads(json.dumps(ledgers.described(loader)))
    kind, is_resized = now["the dataset"], entries[0]["ranks"] != rank.total
    if is_resized:
        gathering.require_all(entries)
        entries = [each for each in entries if each["progress"] is not None] or entries
        own = entries[rank.number % len(entries)]
    else:
        own = gathering.entry_of(entries, rank)
    then, progress = json.loads(own["loader"]), own["progress"]
    ledger = Ledger(kind, is_under_way=progress is not None, is_loaded=True)
    ledger.has_other_ranks = is_resized
    for name in ("steps", "passes", "seed", "told", "in_shares", "counts"):
        setattr(ledger, name, copy.deepcopy(own[name]))
    if progress is None:  # nothing of an epoch is at stake
        _require_same({"the dataset": then["the dataset"]}, now)
        return ledger
    if any(each["has_gaps"] for each in (entries if is_resized else [own])):
        raise ResumeError("the state was taken with in_order=False, between batches out of order")
    if is_resized and len({each["loader"] for each in entries}) > 1:
        raise _not_at_this_size(entries, rank, "each rank had other data")
    sizes = (then["batch_size"] or 0) * own["ranks"], (now["batch_size"] or 0) * rank.total
    is_the_same_globally = is_resized and sizes[0] == sizes[1]
    _require_same(then | {"batch_size": now["batch_size"]} if is_the_same_globally else then, now)
    is_rebatched = then["batch_size"] != now["batch_size"]
    ledger.is_resized = is_resized or is_rebatched
    if kind == PIPE:
        ledger.mark = _pieces(loader, entries if is_resized else [own], rank, then, now)
        if is_resized:
            division = loader._division()  # a single share's last maps can go to many workers
            ledger.in_shares &= not division.maps
            ledger.in_shares |= pipes.runs_in_shares(division, len(ledger.mark))
    elif kind == INDICES:
        ledger.mark = _taken(index_sampler(loader), entries, own, rank, is_rebatched)
    elif is_resized or is_rebatched:
        raise ResumeError(
            "a stream is resumed by reading it again, which needs the same ranks and batch size. "
            "A pipe with a sharding_filter() resumes at any size"
        )
    else:
        ledger.mark, ledger.is_checked = progress, "order" not in accepted.get()
    return ledger


def _require_same(then: dict[str, Any], now: dict[str, Any]) -> None:
    for key, value in then.items():
        if key in ("pipeline", "the last maps") and key in now:
            description.require_same(value, now[key], "stage" if key == "pipeline" else "last map")
        elif value != now.get(key) and key not in accepted.get():
            advice = f". {how_to_accept(key)}" * (key == "batch_size")
            raise ResumeError(f"{key} was {value!r}, and is now {now.get(key)!r}{advice}")


def _not_at_this_size(entries: list[Any], rank: Share, reason: str) -> ResumeError:
    return ResumeError(
        f"the state was taken with {entries[0]['ranks']} ranks, there are now {rank.total}, and "
        f"the rest of its epoch cannot be divided anew: {reason}. Finish the epoch at the old size"
    )


def _taken(sampler: Any, entries: list[Any], own: Any, rank: Share, is_rebatched: bool) -> Taken:
    progress, is_resized = dict(own["progress"]), own["ranks"] != rank.total
    used, is_checked = progress.pop("used"), "order" not in accepted.get()
    taken = Taken(**progress)._replace(calls=tuple(progress["calls"]), is_checked=is_checked)
    if used is not None and (is_resized or is_rebatched):
        if len({each["progress"]["used"] for each in entries if each["progress"]}) > 1:
            raise _not_at_this_size(entries, rank, "a rank has passed over a batch that failed")
        if is_resized and len(entries) < own["ranks"]:  # some have ended, so all have given all
            used = max(used, len(orders.inner_of(sampler).dataset))
        return Taken(taken.calls, used, is_dealt=True)
    if is_resized:
        raise _not_at_this_size(entries, rank, "the sampler is not torch's DistributedSampler")
    if is_rebatched and not orders.is_a(sampler, "BatchSampler"):
        raise ResumeError("the batch size can change only with torch's own BatchSampler")
    return taken._replace(lead=taken.indices, batches=0) if is_rebatched else taken


def _pieces(
    loader: Any, entries: list[Any], rank: Share, then: dict[str, Any], now: dict[str, Any]
) -> tuple[Piece, ...]:
    found = [pieces.from_plain(each) for entry in entries for each in entry["progress"]]
    stages = zip(then["pipeline"], now["pipeline"], strict=True)
    if any(old.get("weights") != new.get("weights") for old, new in stages) and not all(
        each.is_exact for each in found
    ):
        raise ResumeError(
            "the weights cannot change before this epoch ends, as ranks share a part of it since "
            "their number changed, or as it is at its very end"
        )
    if then["batch_size"] != now["batch_size"]:
        size = now["batch_size"] or 1
        found = [e._replace(block=size, origin=e.position) if e.is_exact else e for e in found]
    if entries[0]["ranks"] != rank.total:
        head = loader._division().head
        if (reason := _against_dealing(head, found, rank)) is not None:
            raise _not_at_this_size(entries, rank, reason)
        found = pieces.dealt(found, rank)
    return tuple(copy.deepcopy(each) if each.snapshot else each for each in found)


def _against_dealing(head: Any, found: list[Piece], rank: Share) -> str | None:
    upstream, is_even = upstream_of(head), not any(e.is_cut for e in found)
    is_even = is_even and len(found) % rank.total == 0
    if found and not upstream.divided_in(found[0].job) & RANKS:
        return "not all of the pipe's sources have a sharding_filter() after them"
    for pipe, _ in sources_first([head]):
        is_by_hand = (pipe._levels() and vars(pipe).get("groups")) or pipe._comes_divided() & RANKS
        if is_by_hand or next(iter(pipe._pipes_within()), None) is not None:
            return f"{registered(pipe).name} has been given its share by the program"
        if pipe._own_counters():
            return f"{registered(pipe).name} would keep the old share for later epochs"
    if upstream.unordered and not is_even:
        return "with ordered=False, two ranks cannot divide one share"
    if upstream.endless and (reason := pipes.against_passes_at_once(head)) is not None:
        shares = (Share(number, rank.total) for number in range(rank.total))
        if len(found) > rank.total or any(len(pieces.dealt(found, each)) > 1 for each in shares):
            return f"{reason}, and the first would never end"
    return None
