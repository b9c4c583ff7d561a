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
from datapipes.epoch.value import Epoch
from datapipes.iter.collating import collate_arrays
from datapipes.iter.mapping import identity
from datapipes.loaders import turns
from datapipes.loading import devices, ledgers, orders, pieces, pipes, safety, seeding
from datapipes.loading.cursors import manner_of
from datapipes.loading.heads import Head
from datapipes.loading.indexed import IndexedPass
from datapipes.loading.ledgers import Ledger
from datapipes.loading.passes import Lasting, Pass, Settings
from datapipes.loading.pieces import Piece
from datapipes.loading.recipe import Recipe
from datapipes.loading.recording import Steps
from datapipes.loading.samplers import Indices
from datapipes.loading.shared import SharedPass
from datapipes.loading.streams import Request
from datapipes.pools import budget, children
from datapipes.resuming import taps
from instrument.adapters.dataloader import wrong_data
from instrument.adapters.dataloader.description import index_sampler

ONE_READER = "an iterable dataset may depend on the loop, or be read only once"


def begin(loader: Any, lasting: Lasting, steps: Steps, iterator: object) -> Pass:
    settings, recipe = _settings(loader), _recipe(loader, steps)
    if settings.workers is None:
        lasting.obstacle = lasting.obstacle or safety.against_any_workers(
            loader.multiprocessing_context
        )
    then = _state_to_go_on_from(loader, lasting)
    ledger = lasting.ledger = then or Ledger(ledgers.kind_of(loader), is_under_way=True)
    if then is None:
        ledger.counts, ledger.told = ledgers.counts_of(loader), _told(loader)
    else:
        wrong_data.goes_on_from_a_state(steps.iteration)
        if ledger.kind == ledgers.PIPE:
            settings.is_persistent = False  # the next epoch may have other shares
            lasting.drop_workers()
    lasting.count_an_epoch()
    if not loader._is_iterable:
        source, ledger.seed = _indices(loader, lasting, then)
        return IndexedPass(recipe, settings, lasting, steps, ledger.seed, source)
    seed = ledger.seed = _seed(loader, lasting, then)
    this = turns.passes[iterator] = turns.Pass(loader, jobs.current())
    this.is_loaded = then is not None
    if (division := loader._division()) is None:
        return _over_a_stream(loader, recipe, settings, lasting, steps, seed, this)
    recipe.step, recipe.head = pipes.Tail(division.maps), division.head
    recipe.manner = manner_of(division.head, bool(division.maps))
    if (batcher := division.batcher) is not None:
        recipe.collate_fn = pipes.Tail([batcher, *division.batch_maps], recipe.collate_fn)
        recipe.is_batched = recipe.collate_may_draw = True
        recipe.batch_size, recipe.drop_last = batcher.batch_size, batcher.drop_last
    opened, mine = _open(division, recipe.batch_size or 1, seed, loader._own.seed)
    if then is None:
        ledger.mark = tuple(each._replace(carried=ledger.counts["carried"]) for each in mine)
        ledger.in_shares = pipes.runs_in_shares(division, len(mine))
    if ledger.in_shares:
        return _over_shares(recipe, settings, lasting, steps, seed)
    one_by_one = len(ledger.mark) > 1 and bool(pipes.against_passes_at_once(division.head))
    batches = recipe.batch_size, recipe.drop_last
    head = Head(division.head, recipe.manner, ledger.mark, opened, *batches, one_by_one, bool(then))
    return IndexedPass(recipe, settings, lasting, steps, seed, head)


def _told(loader: Any) -> int:
    """The latest epoch that the loader, its sampler or its pipes are to have."""
    if loader._is_iterable:
        return max(each.number for each in turns.seeds_in(loader))
    found = orders.found_by(orders.inner_of(index_sampler(loader)))
    return max(loader._run.told, orders.epoch_in(found))


def _state_to_go_on_from(loader: Any, lasting: Lasting) -> Ledger | None:
    """A later epoch that has been set since loading begins, as it would in an unbroken run."""
    ledger = lasting.ledger
    if not ledger.is_loaded:
        return None
    told = _told(loader)
    is_told = not loader._is_iterable or any(each.is_told for each in turns.seeds_in(loader))
    ledger.is_loaded = False
    ledgers.restore(loader, ledger)
    if not (is_told and told > ledger.told):
        return ledger if ledger.is_under_way else None
    if ledger.is_under_way:
        _pass_over(loader, lasting, ledger)
    loader._tell(told)
    return None


def _pass_over(loader: Any, lasting: Lasting, ledger: Ledger) -> None:
    """Leaves the generators as that epoch did."""
    lasting.count_an_epoch()
    if loader._is_iterable:
        _seed(loader, lasting, ledger)
    else:
        ledger.mark = ledger.mark._replace(is_checked=False)
        _indices(loader, lasting, ledger)


def _indices(loader: Any, lasting: Lasting, then: Ledger | None) -> tuple[Indices, int]:
    """With the pass's seed, which is drawn between the sampler's `iter()` and its first index."""
    own = None if loader._own.seed is None else mix(loader._own.seed, lasting.number)
    taken, is_batched = then.mark if then else None, loader.batch_sampler is not None
    seed = _seed(loader, lasting, then) if taken and len(taken.calls) > 1 else None
    source = Indices(index_sampler(loader), is_batched, own, taken, loader._own.uneven is None)
    return source, _seed(loader, lasting, then) if seed is None else seed


def _open(
    division: pipes.Division, size: int, seed: int, given_seed: int | None
) -> tuple[Epoch, tuple[Piece, ...]]:
    """A new epoch, and this rank's pieces of it."""
    job, head = jobs.current()._replace(initial_seed=given_seed or 0), division.head
    has_ranks = job.has_ranks or division.job_shares is not None
    upstream = upstream_of(head)
    # After `set_epoch` a stage keeps its first draw, which must not depend on the first epoch.
    is_kept = given_seed is not None and any(each.since is not None for each in upstream.random)
    draws = mix(given_seed if is_kept else seed, "head")
    with jobs.assuming(in_loader=True, has_ranks=has_ranks, initial_seed=job.initial_seed):
        epoch = seeding.seeded(draws, opening.open_epoch, head)
    state = epoch.to_state(upstream.random)
    state["stages"] = [each and list(each) for each in state["stages"]]
    common = job.initial_seed if has_ranks else seed
    found = [
        Piece(each, state, mix(seed, each.worker.number, rank) >> 1, common, size)
        for each in pipes.jobs_of(division, job)
        for rank in [each.rank.number * bool(upstream.partly_divided)]
    ]
    return epoch, tuple(pieces.dealt(found, job.rank) if division.job_shares else found)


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
        loader._own.skip_errors,
        devices.mover_for(loader._own.device, loader.pin_memory),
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
        may_use_threads=loader._own.threads,
        skips_errors=bool(loader._own.skip_errors),
        collate_may_draw=not any(collate is each for each in plain),
    )


def _seed(loader: Any, lasting: Lasting, then: Ledger | None = None) -> int:
    """Draws what torch's loader does, so that later epochs have its indices too."""
    if then is not None:  # the program restores the global generators itself
        is_new = lasting.seed is None or not loader.persistent_workers
        seeding.seeded(0, _seed, loader, lasting)
        lasting.seed = then.seed if is_new else lasting.seed
        return then.seed
    if lasting.seed is not None and loader.persistent_workers:
        return mix(lasting.seed, lasting.number) >> 1
    if (torch := sys.modules.get("torch")) is not None:
        number = torch.empty((), dtype=torch.int64, device="cpu")
        lasting.seed = int(number.random_(generator=loader.generator))
    elif loader._own.seed is None:
        lasting.seed = random.getrandbits(63)
    else:
        lasting.seed = mix(loader._own.seed, lasting.number, "workers") >> 1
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
    recipe: Recipe, settings: Settings, lasting: Lasting, steps: Steps, seed: int
) -> Pass:
    pipe, workers, shares = recipe.dataset, settings.workers, len(lasting.ledger.mark)
    if workers is None:
        functions = filter(None, (users_function(each) for each, _ in sources_first([pipe])))
        look = safety.Look(*functions, recipe.collate_fn)
        lasting.obstacle = lasting.obstacle or look.against_a_fork()
        claim = budget.Claim()
        most = claim.memory_left() // budget.worker_bytes()
        workers = 0 if lasting.obstacle else max(1, min(math.ceil(2 * claim.cores_left()), most))
    workers = min(workers, shares)
    workers = workers and math.ceil(shares / math.ceil(shares / workers))
    board = compare = None
    is_new = not any(each.position for each in lasting.ledger.mark)
    if jobs.current().has_ranks and jobs.neighbours():
        board = lasting.pool.board if lasting.pool else Board(1)
        compare = taps.exchange_for([recipe.head], board, lasting.epochs) if is_new else None
    request = Request(0, seed, serial=lasting.epochs)
    return SharedPass(recipe, settings, lasting, steps, request, workers, board, compare)
