"""Keeps the epoch in the state of torchdata's StatefulDataLoader, whose workers may be new."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from datapipes import epochs
from datapipes.loaders import dataloader
from instrument.base.signatures import passing_for

KEY = "pipespan"


def keep_epochs(module: ModuleType) -> None:
    kind, inner = module.StatefulDataLoader, module.stateful_dataloader
    dataloader.accept_shuffle(kind)
    get_iterator, parallel = kind._get_iterator, inner._StatefulMultiProcessingDataLoaderIter
    reset = parallel._reset

    @passing_for(get_iterator)
    def _get_iterator(loader: Any) -> Any:
        state = loader.next_iter_state or {}
        if KEY in state:
            _restore(loader, state[KEY])
        began = _epochs_of(loader)
        iterator = get_iterator(loader)
        vars(iterator)[KEY] = began
        if state and KEY not in state and not loader.num_workers:
            _replay(iterator, state, loader.batch_size or 1)
        return iterator

    @passing_for(reset)
    def _reset(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        vars(iterator)[KEY] = _epochs_of(loader)
        reset(iterator, loader, *args, **kwargs)

    kind._get_iterator, parallel._reset = _get_iterator, _reset
    for each in (parallel, inner._StatefulSingleProcessDataLoaderIter):
        _add_to_state(each)


def _add_to_state(kind: Any) -> None:
    original = kind.state_dict

    @passing_for(original)
    def state_dict(iterator: Any) -> Any:
        state, ours = original(iterator), vars(iterator).get(KEY)
        return state if ours is None else {**state, KEY: {**ours, "seeds": list(ours["seeds"])}}

    kind.state_dict = state_dict


def _epochs_of(loader: Any) -> dict[str, Any] | None:
    seeds = [each.epoch for each in dataloader.seeds_of(loader)]
    if not hasattr(type(loader.dataset), "__iter__") and not seeds:
        return None
    return {"workers": loader.num_workers, "epoch": epochs.begun(loader), "seeds": seeds}


def _restore(loader: Any, ours: dict[str, Any]) -> None:
    if ours["workers"] != loader.num_workers and dataloader.roots_of(loader):
        from datapipes.resuming.demand import ResumeError

        raise ResumeError(
            f"the state was taken with {ours['workers']} workers, and there are now "
            f"{loader.num_workers}"
        )
    epochs.set_begun(loader, ours["epoch"])
    for each, epoch in zip(dataloader.seeds_of(loader), ours["seeds"], strict=False):
        each.epoch = epoch


def _replay(iterator: Any, state: dict[str, Any], batch_size: int) -> None:
    """A state from before pipes had one. The loader would now start the epoch again, silently."""
    fetcher = state.get("fetcher_state") or {}
    items: Any = getattr(iterator._dataset_fetcher, "dataset_iter", None)
    is_ours = type(items).__module__.startswith("_native.") and hasattr(type(items), "state_dict")
    if is_ours and fetcher.get("dataset_iter_state") is None and state.get("dataset_state") is None:
        for _ in range(state["_num_yielded"] * batch_size):
            next(items, None)
