"""The changes that a DataLoader allows, the plainest first."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from instrument.diagnosis import changes, lanes, thresholds
from instrument.diagnosis.advice.loaders import Loader, notes_of
from instrument.diagnosis.advice.remedies import Trial
from instrument.diagnosis.model import Flow
from instrument.diagnosis.prices import PACKED_TENSORS
from instrument.diagnosis.verdict import Judged
from instrument.reading.catalog import SiteSummary
from instrument.reading.evidence import FOR_WORKERS_ONLY, LIBRARIES, SETTING


def sizes(flow: Flow, waits: bool, most: int) -> list[int]:
    """More workers than cores serve only work that waits."""
    cores = max(1, math.floor(flow.cores))
    limit = max(most, cores) if waits else cores
    return sorted({cores, *(2**n for n in range(limit.bit_length()))})


def sharding_first(loader: Loader, site: SiteSummary) -> Trial | None:
    workers = loader.workers
    if workers < 2 or site.key not in loader.plain.repeated:
        return None
    text = f"All {workers} workers repeat its work. Try .sharding_filter() before it"
    change = functools.partial(changes.speed_up, factors={site.key: workers})
    return Trial("shard_first", site, workers, change, text)


def trials(loader: Loader) -> Iterator[Trial]:
    yield from _for_tiny_samples(loader)
    sharers = _sharers(loader)
    for options in _keywords(loader):
        if loader.takes(options):
            yield _with_keywords(loader, sharers, options)
    if loader.definition.own:
        return
    plain, batch = loader.plain, loader.plain.batch.cloned()
    if loader.workers and batch.packed() != batch:
        text = "Try returning tensors, which pass through shared memory and are not pickled"
        if batch.tensors > thresholds.MANY_TENSORS:
            text = f"Try packing a batch's {batch.tensors:,.0f} tensors into a few, in collate_fn"
        change = functools.partial(changes.send_instead, loader=plain, batch=batch.packed())
        if (
            batch.tensors > thresholds.MANY_TENSORS
            or batch.packed().tensor_bytes > thresholds.PACKING_GROWS * batch.tensor_bytes
        ):
            yield Trial("pack", loader.site, PACKED_TENSORS, change, text)


def own_loader(loader: Loader) -> Iterator[Trial]:
    """Only in place of torch's own class, which the program builds itself."""
    definition = loader.definition
    if not definition.replaceable or definition.iterable or loader.setting in LIBRARIES:
        return
    workers = loader.workers or max(1, math.floor(loader.loop.measured.flow.cores))
    stays = loader.obstacles.keys() & {"handle", "generator", "cache"} or not loader.plain.forks
    if not loader.workers and (stays or loader.ruled_out({"num_workers": workers})):
        return
    how = "" if loader.workers else " with no num_workers"
    text = f"Try `from datapipes import DataLoader`{how}, whose workers send batches more cheaply"
    change = functools.partial(changes.use_own_loader, loader=loader.plain, workers=workers)
    yield Trial("own_loader", loader.site, workers, change, text)


def _for_tiny_samples(loader: Loader) -> Iterator[Trial]:
    flow, site = loader.loop.measured.flow, loader.site
    costs = changes.fetching(flow, loader.plain)
    looked_up = {each.key for each in lanes.upstream(site) if each.definition.intercepted}
    samples = max((cost.items for cost in costs if cost.site in looked_up), default=0)
    batch = round(samples / (max(c.items for c in flow.costs() if c.site == site.key) or 1))
    tiny = sum(cost.service for cost in costs) < thresholds.TINY_SAMPLE_NS * samples
    if tiny and batch >= thresholds.SMALLEST_BATCH and not site.definition.iterable:
        text = (
            "Each sample is tiny, and costs a call. Try fetching a batch at once, by indexing "
            f"with a list: batch_size=None, sampler=BatchSampler(sampler, {batch}, False)"
        )
        change = functools.partial(changes.fetch_batches, loader=loader.plain)
        yield Trial("fetch_batches", site, batch, change, text)


def _keywords(loader: Loader) -> Iterator[dict[str, Any]]:
    flow, plain, now = loader.loop.measured.flow, loader.plain, loader.workers
    costs = [cost for cost in flow.costs() if cost.site in plain.behind | {plain.site}]
    working = [cost for cost in costs if cost.kind == "stage"]
    blocked, cpu = sum(cost.blocked for cost in working), sum(cost.cpu for cost in working)
    waits = blocked > thresholds.WORK_WAITS * cpu
    stalls = any(cost.stalls for cost in working)
    may_keep = loader.epochs > 1 and (loader.is_rebuilt or not loader.definition.persistent)
    keeping: list[dict[str, Any]] = [{}] + [{"persistent_workers": True}] * may_keep
    counts = sizes(flow, waits, thresholds.MOST_WORKERS)
    more, fewer = [n for n in counts if n > now], [n for n in counts[::-1] if n < now]
    for workers in [now] * bool(now) + more + fewer:
        resized = {"num_workers": workers} if workers != now else {}
        deeper = {math.ceil(plain.burst / workers), *thresholds.DEEPER_PREFETCH * stalls}
        factors = [None, *sorted(each for each in deeper if each > loader.prefetch)]
        factors += [1] * (loader.prefetch > 1 and loader.needs(resized) is not None)
        for factor, kept in itertools.product(factors, keeping if workers >= now else keeping[:1]):
            options = resized | kept | ({"prefetch_factor": factor} if factor else {})
            if options and all(map(loader.knows, options)):
                yield options
    if now:
        yield {"num_workers": 0} | _that_need_workers(loader)


def _that_need_workers(loader: Loader) -> dict[str, Any]:
    """torch refuses these without workers."""
    options: dict[str, Any] = {"persistent_workers": False} if loader.definition.persistent else {}
    return options | {k: v for k, v in FOR_WORKERS_ONLY.items() if k in loader.obstacles}


def _sharers(loader: Loader) -> list[Loader]:
    """The other loops' loaders whose workers are set in the same place."""
    scope = loader.loop.scope
    roots = (
        root
        for root in scope.roots
        if root.definition.queue == "loader" and root is not loader.loop.root
        if root.definition.workers == loader.workers
        if notes_of(root, SETTING) == {"": loader.setting}
    )
    return [
        Loader(Judged(scope, e.key), e) for e in itertools.islice(roots, thresholds.MOST_SHARERS)
    ]


def _with_keywords(loader: Loader, sharers: list[Loader], options: dict[str, Any]) -> Trial:
    now, workers = loader.workers, options.get("num_workers", loader.workers)
    action = "loader_workers" if workers > now else "fewer_workers"
    if workers == now:
        action = "prefetch_factor" if "prefetch_factor" in options else "persistent_workers"
    theirs = {each: _shared(each, options) for each in sharers}
    everyone = {loader: options, **theirs}
    action, need = next(filter(None, (e.needs(o) for e, o in everyone.items())), (action, None))
    text = f"Try {loader.worded(options)}{f', {need}' if need else ''}"
    if names := [each.site.name for each, some in theirs.items() if some]:
        text += f", which holds for {' and '.join(names)} too"
    return Trial(
        *(action, loader.site, workers, functools.partial(loader.change, options), text),
        options={} if need else options,
        needs=need,
        ruled_out=next(filter(None, (e.ruled_out(o) for e, o in everyone.items())), None),
        keeps_workers=bool(options.get("persistent_workers")),
        elsewhere={e.site.key: functools.partial(e.change, o) for e, o in theirs.items() if o},
    )


def _shared(sharer: Loader, options: dict[str, Any]) -> dict[str, Any]:
    """A library or a line that builds both gives them every keyword, and a name only its own."""
    if not set(sharer.setting or "") & set("/:"):
        return {name: options[name] for name in options.keys() & {"num_workers"}}
    return options | ({"persistent_workers": False} if sharer.is_rebuilt else {})
