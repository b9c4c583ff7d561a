"""A state that a release took goes on with exactly the rest of its epoch."""

import json
import shutil
from itertools import islice

import pytest
import torch  # noqa: F401 (the loaders need it)
from released import states
from released.orders import rank
from released.stored import RELEASES, expected
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


def going_on(name, job, state):
    iterable = states.source(name, job, StatefulDataLoader)
    if states.JOBS[job][1] is None:
        (items := iter(iterable)).load_state_dict(state)
        return iterable, items, items.state_dict
    iterable.load_state_dict(state)
    return iterable, iter(iterable), iterable.state_dict


@pytest.mark.parametrize("name", states.PIPELINES)
@pytest.mark.parametrize("job", states.JOBS)
@pytest.mark.parametrize(
    "release", [each for each in RELEASES if (each / "states.json").exists()], ids=lambda p: p.name
)
def test_the_rest_comes_even_if_it_is_broken_off_again(release, job, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(release / "shards", "shards")
    ranks, options = states.JOBS[job]
    for number in range(ranks):
        saved = expected(release, "states")[job][f"{name}: {number}"]
        with rank(number, of=ranks):
            _, items, state_dict = going_on(name, job, saved["state"])
            got = list(islice(items, 9))
            _, items, _ = going_on(name, job, json.loads(json.dumps(state_dict())))
            got += islice(items, states.ENOUGH - 9)
        if name == "inner, no seed" and ranks == 1 and not options:
            # Pipes that were not built yet draw from the global generator. The open one goes on.
            assert got[:7] == saved["rest"][:7] and sorted(got[:57]) == sorted(saved["rest"][:57])
        elif name == "mix" and ranks == 1 and not options:  # so do the laps that had not begun
            from_the_small = [[max(n, 499) for n in each] for each in (got, saved["rest"])]
            assert got[:20] == saved["rest"][:20] and from_the_small[0] == from_the_small[1]
        else:
            assert got == saved["rest"]
