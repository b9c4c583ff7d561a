import threading

import numpy
import torch
from torch.utils.data import DataLoader

from datapipes import IterableWrapper


def draw(_):
    return torch.rand(1).item(), numpy.random.rand()


def test_torchs_draws_follow_the_seed():
    def run(workers, seed):
        return list(IterableWrapper(range(6)).parallel_map(draw, workers, "process", seed=seed))

    before = torch.get_rng_state()
    assert run(1, seed=3) == run(3, seed=3)
    assert len({each for seed in (3, 4) for pair in run(2, seed) for each in pair}) == 24
    assert torch.equal(torch.get_rng_state(), before)


def test_forks_while_another_thread_draws():
    """That thread holds the generator's lock nearly all the time."""
    noise, stop = torch.empty(1 << 21), threading.Event()

    def keep_drawing():
        while not stop.is_set():
            noise.exponential_()

    thread = threading.Thread(target=keep_drawing)
    thread.start()
    try:
        for _ in range(3):
            pool = IterableWrapper([0]).parallel_map(draw, 1, "process", start_method="fork")
            loader = DataLoader([0], num_workers=1, collate_fn=draw, multiprocessing_context="fork")
            assert len(list(pool)) == len(list(loader)) == 1
    finally:
        stop.set()
        thread.join()
