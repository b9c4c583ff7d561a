"""Chooses the kind of pass that a loader's dataset needs, and begins one."""

from __future__ import annotations

import math
import multiprocessing
import random
import sys
from typing import Any

from datapipes.core.graph import sources_first, users_function
from datapipes.core.pipe import pipes_of
from datapipes.epoch import jobs, opening
from datapipes.epoch.comparing import Board
from datapipes.epoch.seeds import mix
from datapipes.epoch.upstream import upstream_of
from datapipes.iter.collating import collate_arrays
from datapipes.iter.mapping import identity
from datapipes.loaders import turns
from datapipes.loading import devices, pipes, safety, seeding
from datapipes.loading.indexed import IndexedPass
from datapipes.loading.passes import Lasting, Pass, Settings
from datapipes.loading.recipe import Recipe
from datapipes.loading.recording import Steps
from datapipes.loading.samplers import Indices
from datapipes.loading.shared import SharedPass
from datapipes.loading.streams import Request, SharedEpoch
from datapipes.pools import budget, children
from datapipes.resuming import taps
from instrument.adapters.dataloader.description import index_sampler

ONE_READER = "an iterable dataset may depend on the loop, or be read only once"


def begin(loader: Any, lasting: Lasting, steps: Steps, iterator: object) -> Pass:
    settings, recipe = _settings(loader), _recipe(loader, steps)
    if settings.workers is None:
        lasting.obstacle = lasting.obstacle or safety.against_any_workers(
            loader.multiprocessing_context
        )
    lasting.epochs += 1
    if not loader._is_iterable:
        own = None if loader.seed is None else mix(loader.seed, lasting.epochs)
        source = Indices(index_sampler(loader), recipe.is_batched, own)
        return IndexedPass(recipe, settings, lasting, steps, _seed(loader, lasting), source)
    seed = _seed(loader, lasting)
    this = turns.passes[iterator] = turns.Pass(loader, jobs.current())
    if (division := loader._division()) is None:
        return _over_a_stream(loader, recipe, settings, lasting, steps, seed, this)
    if division.shares > 1:
        return _over_shares(division.shares, recipe, settings, lasting, steps, seed)
    recipe.step, batcher = pipes.Tail(division.maps), division.batcher
    if batcher is not None:
        recipe.collate_fn = pipes.Tail([batcher, *division.batch_maps], recipe.collate_fn)
        recipe.is_batched = recipe.collate_may_draw = True
        recipe.batch_size, recipe.drop_last = batcher.batch_size, batcher.drop_last
    head = pipes.Head(division, recipe.batch_size, recipe.drop_last, mix(seed, "head"))
    return IndexedPass(recipe, settings, lasting, steps, seed, head)


def _settings(loader: Any) -> Settings:
    is_auto, context = loader._is_auto, loader.multiprocessing_context
    if context is None:  # a program that never had workers may have no `__main__` guard
        context = multiprocessing.get_context("fork") if is_auto else children.context_for(None)
    return Settings(
        None if is_auto else loader.num_workers,
        loader.prefetch_factor if loader._limits_prefetch else None,
        loader.persistent_workers,
        loader.in_order,
        loader.timeout,
        context,
        loader.skip_errors,
        devices.mover_for(loader.device, loader.pin_memory),
    )


def _recipe(loader: Any, steps: Steps) -> Recipe:
    collate, data = loader.collate_fn, sys.modules.get("torch.utils.data")
    plain = [
        collate_arrays,
        identity,
        *([data.default_collate, data.default_convert] if data else ()),
    ]
    return Recipe(
        steps.stage,
        loader.dataset,
        collate,
        is_batched=loader.batch_sampler is not None,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        worker_init_fn=loader.worker_init_fn,
        has_users_init=loader.worker_init_fn is not None,
        is_auto=loader._is_auto,
        may_use_threads=loader.threads,
        skips_errors=bool(loader.skip_errors),
        collate_may_draw=not any(collate is each for each in plain),
    )


def _seed(loader: Any, lasting: Lasting) -> int:
    """Draws what torch's loader does, so that later epochs have its indices too."""
    if lasting.seed is not None and loader.persistent_workers:
        return mix(lasting.seed, lasting.epochs) >> 1
    if (torch := sys.modules.get("torch")) is not None:
        number = torch.empty((), dtype=torch.int64, device="cpu")
        lasting.seed = int(number.random_(generator=loader.generator))
    elif loader.seed is None:
        lasting.seed = random.getrandbits(63)
    else:
        lasting.seed = mix(loader.seed, lasting.epochs, "workers") >> 1
    return lasting.seed


def _over_a_stream(
    loader: Any,
    recipe: Recipe,
    settings: Settings,
    lasting: Lasting,
    steps: Steps,
    seed: int,
    this: turns.Pass,
) -> Pass:
    roots = pipes_of(loader.dataset)
    if not settings.workers:
        lasting.obstacle = ONE_READER if settings.workers is None else None
        batches = SharedPass(recipe, settings, lasting, steps, Request(0, seed), 0, None, None)
        if not roots:  # or they have counted for themselves
            turns.count_on(this)
        return batches
    this.serial, request = lasting.epochs, Request(0, seed)
    if lasting.pool is None:
        this.board = Board(settings.workers)
        recipe.worker_init_fn = turns.WorkerStart(this, loader.worker_init_fn, loader.dataset)
    else:
        this.board, request = lasting.pool.board, Request(0, seed, begin=turns.message_for(this))
    compare = taps.exchange_for(roots, this.board, this.serial) if jobs.neighbours() else None
    batches = SharedPass(
        recipe, settings, lasting, steps, request, settings.workers, this.board, compare
    )
    # Workers that start later must find the pipes' epochs as these have, which `this` has copied.
    turns.count_on(this)
    return batches


def _over_shares(
    shares: int, recipe: Recipe, settings: Settings, lasting: Lasting, steps: Steps, seed: int
) -> Pass:
    pipe, workers = recipe.dataset, settings.workers
    if workers is None:
        functions = filter(None, (users_function(each) for each, _ in sources_first([pipe])))
        look = safety.Look(*functions, recipe.collate_fn)
        lasting.obstacle = lasting.obstacle or look.against_a_fork()
        claim = budget.Claim()
        most = claim.memory_left() // budget.worker_bytes()
        workers = 0 if lasting.obstacle else max(1, min(math.ceil(2 * claim.cores_left()), most))
    workers = min(workers, shares)
    workers = workers and math.ceil(shares / math.ceil(shares / workers))
    with jobs.assuming(in_loader=True):
        epoch = seeding.Stream(mix(seed, "head")).run(opening.open_epoch, pipe)
    state = epoch.to_state(upstream_of(pipe).random)
    common = 0 if epoch.job.has_ranks else seed
    request = Request(0, seed, SharedEpoch(epoch.job, state, common, shares, lasting.epochs))
    board = compare = None
    if epoch.job.has_ranks and jobs.neighbours():
        board = lasting.pool.board if lasting.pool else Board(1)
        compare = taps.exchange_for([pipe], board, lasting.epochs)
    return SharedPass(recipe, settings, lasting, steps, request, workers, board, compare)
