import io
import json
import signal
from itertools import islice

import pytest
import torch
from launching import on_two_ranks
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import instrument
from datapipes import IterableWrapper, ResumeError

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")
SETTINGS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def build():
    files = IterableWrapper(range(0, 60, 6)).shuffle(seed=1).sharding_filter()
    return files.flatmap(lambda n: IterableWrapper(range(n, n + 6)).shuffle(seed=n)).shuffle(
        buffer_size=4, seed=2
    )


class Returning(IterableDataset):
    def __iter__(self):
        return iter(build())


class Yielding(IterableDataset):
    def __init__(self):
        self.pipe = build()

    def __iter__(self):
        yield from self.pipe


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("options", SETTINGS, ids=str)
@pytest.mark.parametrize("dataset", [build, Returning, Yielding])
def test_the_rest_and_later_epochs_are_those_of_an_unbroken_run(dataset, options):
    def make():
        return StatefulDataLoader(dataset(), 4, collate_fn=list, **options)

    list(loader := make())
    states, batches = [], []
    for batch in loader:
        batches.append(batch)
        states.append(saved(loader.state_dict()))
    finished, following = saved(loader.state_dict()), list(loader)
    for cut in (3, len(batches)):
        (loader := make()).load_state_dict(states[cut - 1])
        assert [list(loader), list(loader)] == [batches[cut:], following]
    (loader := make()).load_state_dict(finished)
    assert list(loader) == following


@pytest.mark.parametrize("options", SETTINGS[:2], ids=str)
def test_an_unseeded_epoch_goes_on_and_its_catching_up_is_start_up(options):
    def make():
        return StatefulDataLoader(
            IterableWrapper(range(40)).shuffle().sharding_filter(), None, **options
        )

    batches = iter(loader := make())
    list(islice(batches, 9))
    (again := make()).load_state_dict(saved(loader.state_dict()))
    with instrument.profile() as prof:
        assert list(again) == list(batches)
    assert prof.diagnose().steps == 31


@pytest.mark.parametrize(("then", "now"), [(2, 1), (1, 2), (0, 2), (2, 0)])
def test_another_number_of_workers_is_refused(then, now):
    next(iter(loader := StatefulDataLoader(build(), num_workers=then)))
    (other := StatefulDataLoader(build(), num_workers=now)).load_state_dict(loader.state_dict())
    with pytest.raises(ResumeError, match=f"with {then} workers, and there are now {now}. Fin"):
        iter(other)


def test_a_dataset_that_builds_an_unseeded_pipe_is_replayed_alike():
    class Building(IterableDataset):
        def __iter__(self):
            yield from IterableWrapper(range(60)).shuffle()

    first = list(loader := StatefulDataLoader(Building(), None))
    given = list(islice(batches := iter(loader), 23))
    (again := StatefulDataLoader(Building(), None)).load_state_dict(saved(loader.state_dict()))
    assert list(again) == list(batches) and given != first[:23]


def test_a_loaders_state_from_before_pipes_had_one_is_replayed():
    batches = iter(loader := StatefulDataLoader(build(), 4, collate_fn=list))
    list(islice(batches, 3))
    state = loader.state_dict()
    del state["pipespan"]
    state["fetcher_state"]["dataset_iter_state"] = None
    (again := StatefulDataLoader(build(), 4, collate_fn=list)).load_state_dict(state)
    assert list(again) == list(batches)


def test_a_loader_within_a_pipeline_resumes_if_it_has_a_state():
    def make(kind):
        return IterableWrapper(kind(build(), None), deepcopy=False).prefetch(2)

    list(pipe := make(StatefulDataLoader))
    list(islice(items := iter(pipe), 9))
    (again := iter(make(StatefulDataLoader))).load_state_dict(saved(items.state_dict()))
    assert list(again) == list(items)
    next(items := iter(make(DataLoader)))
    with pytest.warns(UserWarning), pytest.raises(ResumeError, match="StatefulDataLoader"):
        iter(make(DataLoader)).load_state_dict(items.state_dict())


@pytest.mark.parametrize("options", SETTINGS[:2], ids=str)
def test_the_recipes_for_feeding_and_for_checkpoints_go_together(options):
    def feed():
        loader = StatefulDataLoader(build(), 4, collate_fn=list, **options)
        return loader, iter(IterableWrapper(loader).pin_memory(pin_memory_fn=same).fullsync())

    def same(batch, device):
        return batch

    loader, batches = feed()
    list(islice(batches, 3))
    with pytest.raises(ResumeError, match="Take the state of that pipeline's iterator"):
        loader.state_dict()
    (again := feed()[1]).load_state_dict(saved(batches.state_dict()))
    assert list(again) == list(batches) != []


JOB = """
    import multiprocessing
    from torchdata.stateful_dataloader import StatefulDataLoader
    from datapipes import IterableWrapper

    def make():
        pipe = IterableWrapper(range(96)).shuffle().sharding_filter().shuffle(buffer_size=5)
        options = {"num_workers": 2, "persistent_workers": RANK == 0}
        return StatefulDataLoader(pipe, 4, collate_fn=list, **options)

    loader, path, seen = make(), f"{RANK}.pt", [[]]
    if os.path.exists(path):
        state, seen = torch.load(path, weights_only=True)
        loader.load_state_dict(state)
    while len(seen) < 4:
        for batch in loader:
            seen[-1] += batch
            if [len(seen), len(seen[-1])] == [2, 20]:
                torch.save([loader.state_dict(), seen], path)
                torch.distributed.barrier()
                for worker in multiprocessing.active_children():
                    worker.kill()
                os.kill(os.getpid(), 9)
        seen.append([])
    unbroken = make()
    assert seen[:3] == [sum(unbroken, []) for _ in range(3)]
    with open(f"{RANK}.json", "w") as file:
        json.dump(seen[:3], file)
"""


def test_two_ranks_are_killed_and_go_on(python, tmp_path):
    killed = on_two_ranks(python, tmp_path, JOB, check=False)
    assert killed.returncode and signal.SIGKILL.name in killed.stderr
    on_two_ranks(python, tmp_path, JOB)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert [sorted(a + b) for a, b in zip(*ranks, strict=True)] == [list(range(96))] * 3
