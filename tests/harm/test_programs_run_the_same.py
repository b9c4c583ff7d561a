"""Ordinary programs, with and without recording: the same output, status, files and warnings."""

import subprocess
import sys
import textwrap

import pytest
import torch
from command import PIPESPAN

import instrument

PROGRAMS = {
    "closes every descriptor": """
        list(IterableWrapper(range(10)))
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        os.closerange(3, 400)
        files = [open(f"{n}.txt", "w") for n in range(200)]
        print([file.fileno() for file in files[:3]])
        for file in files:
            file.write("before ")
            file.flush()
        with instrument.profile(enabled="PIPESPAN_DIR" in os.environ):
            for n in IterableWrapper(range(100_000)).map(abs):
                if n % 100 == 0:
                    with instrument.record_function(f"span {n}"):
                        time.sleep(n % 10_000 == 0 and 0.001)
        if os.fork() == 0:
            os._exit(sum(os.write(file.fileno(), b"child ") != 6 for file in files))
        print(os.wait()[1])
        for file in files:
            file.write("after")
            file.close()
    """,
    "redirects descriptors": """
        log = open("log.txt", "w")
        pipe = iter(IterableWrapper(range(100_000)).map(abs))
        next(pipe)
        for number in range(log.fileno() + 1, 200):
            os.dup2(log.fileno(), number)
        print(sum(pipe), os.write(199, b"mine"))
    """,
    "fails in a stage": """
        warnings.warn("old", DeprecationWarning)
        try:
            list(IterableWrapper([1, 0]).map(lambda n: 1 / n))
        except ZeroDivisionError as error:
            print(repr(error), error.__context__)
        sys.exit(3)
    """,
    "times out": """
        def time_out(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, time_out)
        for _ in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                pipe = IterableWrapper(range(300_000)).with_key(lambda n: sum(range(99)))
                for _ in pipe:
                    with instrument.tags(pipe=pipe):
                        pass
            except TimeoutError:
                print("timed out")
    """,
    "forks under a debugger": """
        def trace(*_):
            return trace

        list(IterableWrapper(range(3)))
        os.register_at_fork(after_in_parent=lambda: None)
        sys.settrace(trace)
        if not os.fork():
            os._exit(0)
        print(os.wait()[1])
    """,
    "trains": """
        import cloudpickle, inspect, torch
        from torch.utils.data import DataLoader, Dataset

        class Noise:
            def __call__(self, row, scale=0.1):
                return row + scale * torch.rand(2) + random.random()

        class Rows(Dataset):
            def __init__(self):
                self.transform = Noise()

            def __len__(self):
                return 40

            def __getitem__(self, index, depth=0):
                if depth < 600:
                    return self.__getitem__(index, depth + 1)
                assert inspect.getfullargspec(self.transform.__call__).args[-1] == "scale"
                return self.transform(torch.ones(2) * index)

        torch.manual_seed(0), random.seed(0)
        pickled = cloudpickle.dumps(Rows())
        for workers in (0, 2):
            for batch in DataLoader(Rows(), 8, shuffle=True, num_workers=workers):
                torch.save(batch, "batch.pt")
                print(batch.sum(), cloudpickle.dumps(Rows()) == pickled)
        for method in (Rows.__getitem__, DataLoader.__init__, DataLoader.__iter__):
            print(inspect.getfullargspec(method).args)
        print(torch.rand(1), random.random(), vars(Rows)["__getitem__"].__class__)
    """,
    "defines a dataset for each fold": """
        import gc, torch, weakref
        from torch.utils.data import DataLoader, Dataset, IterDataPipe

        def fold():
            data = torch.ones(4)

            class Rows(Dataset):
                def __len__(self):
                    return 4

                def __getitem__(self, index):
                    return data[index]

            class Stream(IterDataPipe):
                def __iter__(self):
                    yield from data

            list(DataLoader(Rows())), list(DataLoader(Stream()))
            return weakref.ref(data)

        kept = [fold() for _ in range(5)]
        gc.collect()
        print([each() for each in kept])
    """,
    "compiles": """
        import torch
        from torch.utils.data import DataLoader, Dataset

        def backend(graph, inputs):
            print([node.name for node in graph.graph.nodes])
            return graph

        compiled = torch.compile(backend=backend, fullgraph=True)

        class Double:
            def __call__(self, x):
                return x * 2

        class Rows(Dataset):
            def __init__(self):
                self.transform, self.module = Double(), torch.nn.Sequential(torch.nn.ReLU())
                self.fast_transform = compiled(lambda x: self.module(self.transform(x)) - 1)

            def __len__(self):
                return 8

            def __getitem__(self, index):
                return self.fast_transform(self.module(self.transform(torch.ones(3))))

        double = Double()
        step = compiled(lambda batch: double(batch) + 1)
        print([step(batch).sum() for batch in DataLoader(Rows(), 2)])
    """,
}
IMPORTS = """
import os, random, signal, sys, time, warnings
import instrument
from datapipes import IterableWrapper
"""


def outcome(folder, name, launcher):
    folder.mkdir()
    (folder / "job.py").write_text(IMPORTS + textwrap.dedent(PROGRAMS[name]))
    done = subprocess.run([*launcher, "job.py"], cwd=folder, capture_output=True, text=True)
    files = {each.name: each.read_bytes() for each in folder.iterdir()}
    warned = [line.partition(": ")[2] for line in done.stderr.splitlines() if "Warning" in line]
    assert done.stdout, done.stderr
    return done.stdout, done.returncode, files, warned


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_that(name, tmp_path):
    plain = outcome(tmp_path / "plain", name, [sys.executable])
    recorded = outcome(tmp_path / "recorded", name, [*PIPESPAN, "run", "-o", tmp_path / "runs"])
    assert recorded == plain and plain[1] == 3 * (name == "fails in a stage")
    prof = instrument.load(tmp_path / "runs")
    assert prof.stages() and prof.dropped == 0


def test_a_daemons_journal_goes_on(python, tmp_path):
    source = """
        prof = instrument.enable(directory="run")
        os.closerange(3, 1000)
        list(IterableWrapper(range(50_000)))
        os._exit(0)
    """
    assert python(IMPORTS + textwrap.dedent(source)).stderr == ""
    assert len(instrument.load(tmp_path / "run").events()) == 50_001


@pytest.mark.parametrize("recording", [False, True])
def test_spans_and_tags_leave_a_compiled_graph_whole(recording):
    @instrument.record_function("helper")
    def helper(x):
        return x * 2

    def marked(x):
        with instrument.tags(part="forward"), instrument.record_function("forward"):
            return helper(x) + 1

    graphs = []

    def backend(graph, inputs):
        graphs.append([node.name for node in graph.graph.nodes])
        return graph

    with instrument.profile(recording):
        for function in (marked, lambda x: x * 2 + 1):
            assert torch.compile(function, backend=backend, fullgraph=True)(torch.ones(1)) == 3
    assert len(graphs) == 2 and graphs[0] == graphs[1]
