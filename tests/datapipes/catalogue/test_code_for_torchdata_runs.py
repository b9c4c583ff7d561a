"""What was written for torch's datapipes or torchdata runs once its imports are changed."""

import copy
import functools
import importlib
import inspect
import io
import operator
import pkgutil
import random
import re
from pathlib import Path

import pytest
import torch.utils.data.datapipes
from oracle import torchdata_iter, torchdata_map
from torch.utils.data import DataLoader, Dataset
from worker_errors import raises_from_workers

import datapipes
from datapipes import IterableWrapper, IterDataPipe, MapDataPipe, SequenceWrapper, StreamWrapper

EVERY = list(range(24))
GUIDE = (Path(datapipes.__file__).parents[1] / "docs/migration.md").read_text()
LEFT_OUT = set(
    re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", GUIDE.partition("## Left out")[2])))
)


def parameters(thing):
    if inspect.isclass(thing):
        thing = thing.__new__ if "__new__" in vars(thing) else thing.__init__
    found = inspect.signature(thing).parameters.values()
    return [each for each in found if each.name not in ("self", "cls")]


def unaccepted(theirs, ours):
    """The arguments that would not mean the same here."""
    mine = parameters(ours)
    by_name = {each.name: each for each in mine}
    for at, each in enumerate(parameters(theirs)):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        same = by_name.get(each.name)
        if (
            same is None
            or (each.kind is each.POSITIONAL_OR_KEYWORD and mine[at] is not same)
            or (each.default is not each.empty and same.default is same.empty)
        ):
            yield each.name


PEERS = [
    (torchdata_iter, datapipes.iter),
    (torchdata_map, datapipes.map),
    (torch.utils.data.datapipes.iter, datapipes.iter),
    (torch.utils.data.datapipes.map, datapipes.map),
    (
        importlib.import_module("torchdata.datapipes.utils"),
        importlib.import_module("datapipes.utils"),
    ),
    (
        importlib.import_module("torchdata.dataloader2.graph"),
        importlib.import_module("datapipes.graph"),
    ),
    (torch.utils.data.graph_settings, importlib.import_module("datapipes.graph_settings")),
]


@pytest.mark.parametrize(("theirs", "ours"), PEERS, ids=lambda module: module.__name__)
def test_every_public_name_is_here_with_its_arguments_or_is_listed_as_left_out(theirs, ours):
    faults = {}
    for name in set(theirs.__all__) - LEFT_OUT:
        peer = getattr(theirs, name)
        if not hasattr(ours, name):
            faults[name] = "missing"
        elif inspect.isfunction(peer) or (inspect.isclass(peer) and name != "DataPipeGraph"):
            faults[name] = list(unaccepted(peer, getattr(ours, name)))
            public = {
                each for each in vars(peer) if callable(getattr(peer, each)) and each[0] != "_"
            }
            faults[name] += [m for m in public - LEFT_OUT if not hasattr(getattr(ours, name), m)]
    assert not {name: fault for name, fault in faults.items() if fault}


@pytest.mark.parametrize("base", ["IterDataPipe", "MapDataPipe"])
def test_every_chained_method_is_here_or_is_listed_as_left_out(base):
    theirs = {name for name in getattr(torch.utils.data, base).functions if name[0] != "_"}
    assert theirs - set(getattr(datapipes, base).functions) - LEFT_OUT == set()


@pytest.mark.parametrize(("theirs", "ours"), PEERS[:4], ids=lambda module: module.__name__)
def test_a_pipe_is_imported_from_its_submodule_by_its_long_name(theirs, ours):
    assert list(pkgutil.iter_modules(theirs.__path__))
    for name in set(theirs.__all__) - LEFT_OUT - {"IterDataPipe", "MapDataPipe"}:
        peer = getattr(theirs, name)
        module = importlib.import_module(peer.__module__[peer.__module__.index("datapipes") :])
        assert getattr(module, peer.__name__) is getattr(ours, name), name


def test_other_paths():
    from datapipes._decorator import functional_datapipe
    from datapipes.dataloader2.graph import traverse_dps
    from datapipes.datapipe import DataChunk
    from datapipes.utils import janitor
    from datapipes.utils.common import StreamWrapper as Common

    assert (functional_datapipe, DataChunk) == (datapipes.functional_datapipe, datapipes.DataChunk)
    assert (traverse_dps, Common) == (datapipes.traverse_dps, StreamWrapper)
    janitor([stream := StreamWrapper(io.BytesIO())])
    assert stream.closed
    with pytest.raises(ImportError):
        from datapipes.iter.util import nothing  # noqa: F401


class TorchStyle(IterDataPipe):
    def __init__(self):
        self.total, self.number, self.seed, self.enabled = 1, 0, None, False

    def apply_sharding(self, num_of_instances, instance_id):
        self.total, self.number = num_of_instances, instance_id

    def set_seed(self, seed):
        self.seed = seed

    def set_shuffle(self, shuffle=True):
        self.enabled = shuffle

    def __iter__(self):
        order = random.Random(self.seed).sample(EVERY, 24) if self.enabled else EVERY
        return iter(order[self.number :: self.total])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_a_loader_shards_seeds_and_shuffles_a_users_pipe(options, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    epochs = [[], []]
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        loader = DataLoader(TorchStyle().sharding_filter(), None, shuffle=True, **options)
        for number, epoch in enumerate(epochs):
            loader.dataset.set_epoch(number)
            epoch += loader
        with raises_from_workers(datapipes.ShardingError, match="set_epoch"):
            list(loader)
    assert sorted(epochs[0]) == sorted(epochs[1]) == EVERY and epochs[0] != epochs[1]


def test_what_was_set_by_hand_stays():
    def by_hand(worker):
        torch.utils.data.get_worker_info().dataset.apply_sharding(24, worker)

    assert list(DataLoader(TorchStyle(), None, num_workers=2, worker_init_fn=by_hand)) == [0, 1]
    loader = DataLoader(pipe := TorchStyle(), None, shuffle=True)
    pipe.set_seed(5)
    assert list(loader) == random.Random(5).sample(EVERY, 24)
    assert list(DataLoader(pipe, None, shuffle=False)) == EVERY


def test_shuffle_true_switches_a_shuffle_back_on():
    pipe = IterableWrapper(EVERY).shuffle(seed=0).set_shuffle(False)
    assert list(DataLoader(pipe, None, shuffle=True)) == list(
        IterableWrapper(EVERY).shuffle(seed=0)
    )


def test_a_users_method_wins_over_one_that_torch_lacks(python):
    python("""
        from datapipes import IterableWrapper, IterDataPipe, functional_datapipe
        import datapipes, pytest

        for name in ("windowed", "pack", "header", "named", "set_epoch"):
            @functional_datapipe(name, enable_df_api_tracing=False)
            class Mine(IterDataPipe):
                def __init__(self, source):
                    pass
            assert IterDataPipe.functions[name] is Mine
            assert type(getattr(IterableWrapper("a"), name)()) is Mine
        assert list(datapipes.Header("ab", 1)) == ["a"]
        for name in ("map", "pack"):
            with pytest.raises(ValueError, match=f"IterDataPipe.{name} is taken"):
                functional_datapipe(name)(type("Other", (IterDataPipe,), {}))
        IterDataPipe.register_function("total", lambda pipe, start: sum(pipe, start))
        assert IterableWrapper([1, 2]).total(4) == 7
    """)


def test_pipes_are_datasets_and_add_up(python):
    both = SequenceWrapper("ab") + SequenceWrapper("c")
    assert (both[2], len(both), isinstance(both, Dataset)) == ("c", 3, True)
    assert (both + torch.utils.data.Subset("xy", [1]))[3] == "y"
    assert list(IterableWrapper("ab") + IterableWrapper("c")) == list("abc")
    assert isinstance(TorchStyle(), Dataset)
    assert issubclass(type("Either", (Dataset, MapDataPipe), {}), MapDataPipe)
    python("""
        from datapipes import SequenceWrapper
        pipe = SequenceWrapper("a").map(str)
        from torch.utils.data import Dataset, IterableDataset
        assert isinstance(pipe, Dataset) and not isinstance(pipe, IterableDataset)
    """)


def test_a_stream_passes_keywords_on():
    class File:
        def read(self, *, amt):
            return amt

        def close(self, *, force):
            self.forced = force

    stream = StreamWrapper(file_obj=File(), name="a")
    assert stream.read(amt=3) == 3
    stream.close(force=True)
    assert stream.forced


@pytest.mark.parametrize("columns", [0, [0], (0, 2)])
def test_flatmap_takes_columns_with_no_function(columns):
    rows = [("ab", 1, "c")]
    theirs = torchdata_iter.IterableWrapper(rows).flatmap(input_col=columns)
    assert list(IterableWrapper(rows).flatmap(input_col=columns)) == list(theirs)


class Takes2:
    def __init__(self, a=0, b=0):
        pass

    def __call__(self, a, b):
        pass


def takes_3(a, b, c):
    pass


@pytest.mark.parametrize("columns", [0, (0, 1), (0, 1, 2)])
@pytest.mark.parametrize(
    "fn",
    [
        *(Takes2, Takes2(), Takes2().__call__, operator.add, len, str, max),
        *(
            functools.partial(takes_3, 0),
            functools.partial(takes_3, c=0),
            functools.partial(pow, 2),
        ),
    ],
)
def test_the_count_of_arguments_is_checked_as_torch_does(fn, columns):
    def is_refused(source):
        try:
            source([]).map(fn, input_col=columns)
        except ValueError:
            return True
        return False

    assert is_refused(IterableWrapper) == is_refused(torchdata_iter.IterableWrapper)


def test_the_graph_functions_agree_with_torchdatas():
    def edited(pipes, graphs):
        source, other = pipes.IterableWrapper([1, 2]), pipes.IterableWrapper([3, 4])
        left, right = (negated := source.map(operator.neg)).fork(2)
        last = left.zip(header := right.header(1), other).batch(1)
        list(last)
        graph = graphs.traverse_dps(last)
        assert graphs.find_dps(graph, pipes.IterableWrapper) == [source, other]
        assert graphs.list_dps(graph, [left, header])[2:] == [other]
        graph = graphs.replace_dp(graph, source, pipes.IterableWrapper([5, 6]))
        graph = graphs.remove_dp(graphs.remove_dp(graph, negated), header)
        with pytest.raises(RuntimeError):
            graphs.remove_dp(graph, other)
        [(last, _)] = graphs.remove_dp(graph, last).values()
        return list(last)

    assert (
        edited(datapipes, datapipes)
        == edited(torchdata_iter, PEERS[5][0])
        == [(5, 5, 3), (6, 6, 4)]
    )


def test_a_deep_copy_honours_a_pipes_own_state():
    class Forgetting(IterableWrapper):
        def __getstate__(self):
            return super().__getstate__() | {"iterable": "z"}

    pipe = Forgetting("a").concat(IterableWrapper(data := [1]))
    duplicate = copy.deepcopy(pipe)
    data.append(2)
    assert list(duplicate) == ["z", 1]
