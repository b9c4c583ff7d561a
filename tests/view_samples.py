"""Profiles of every kind that a view must cope with, each recorded once."""

import asyncio
import collections
import functools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types

import made_up
import pyarrow as pa
import pyarrow.compute as pc

import export
import instrument
from datapipes import IterableWrapper
from instrument import record_function
from instrument.reading.capture import Capture

HOSTILE = [
    "</script><script>window.injected = 1</script>",
    "<img src=x onerror='window.injected = 1'>(<b>",
    "\"quoted\" 'too' \\ &amp; {{ 7 * 7 }} <!--",
    "#semi;colon\nnewline\ttab\r\x00\x1b[31m\u2028",
    "é😀 \ud800",
]
SAMPLES = {}
_folder = tempfile.TemporaryDirectory()


def sample(make):
    SAMPLES[make.__name__] = functools.cache(make)
    return SAMPLES[make.__name__]


def rewritten(prof, change):
    """`prof` with each batch replaced by the batches `change(batch)`."""
    capture = prof.capture()
    source = types.SimpleNamespace(
        processes=capture.processes,
        batches=lambda _: (new for batch in capture.batches() for new in change(batch)),
    )
    return instrument.Profile.from_capture(Capture([source]))


def in_batches_of(rows, prof):
    return rewritten(prof, lambda b: (b.slice(at, rows) for at in range(0, b.num_rows, rows)))


def replaced(batch, **columns):
    return pa.record_batch(
        [columns.get(name, batch[name]) for name in batch.schema.names], schema=batch.schema
    )


def recorded(pipe, **options):
    with instrument.profile(**options) as prof:
        collections.deque(pipe, 0)
    return prof


def decode(name):
    time.sleep(0.25 if name == "17.jpg" else 0.003)
    return name


def blaming_decode(prof):
    def is_slow(call):
        return call.key == "17.jpg" and call.duration_ns > 1e8

    return made_up.outweighing(prof, "ParallelMapper(decode)", is_slow)


def _loader():
    files = IterableWrapper([f"{n}.jpg" for n in range(40)]).with_key(str).map(str)
    return files.prefetch(4).parallel_map(decode, workers=2).batch(4)


@sample
def empty():
    return instrument.profile()


@sample
def idle():
    return recorded([])


@sample
def threads():
    return recorded(_loader())


@sample
def summary():
    return recorded(_loader(), mode="summary")


@sample
def parquet():
    return export.read_parquet(export.to_parquet(threads(), f"{_folder.name}/threads.parquet"))


@sample
def processes():
    return recorded(IterableWrapper(range(20)).parallel_map(abs, workers=2, kind="process"))


@sample
def forks():
    left, right = IterableWrapper(range(20)).fork(2)
    return recorded(left.map(abs).zip(right))


@sample
def hosts():
    """Two hosts whose pids and tids are the same, and whose spans overlap."""

    def twice(batch):
        ids = {name: pc.add(batch[name], 1 << 30) for name in ("span_id", "parent_id", "link_id")}
        host = pc.dictionary_encode(pa.repeat("elsewhere", batch.num_rows))
        return batch, replaced(batch, host=host, start_ns=pc.add(batch["start_ns"], 999), **ids)

    return rewritten(threads(), twice)


@sample
def tasks():
    async def request(delay):
        with record_function("request"):
            await asyncio.sleep(delay)
            with record_function("parse"):
                pass

    async def serve():
        with record_function("serve"):
            await asyncio.gather(*(request(n / 1000) for n in range(5)))
        with record_function("spawn"):
            late = asyncio.create_task(request(0.001))
        await late

    with instrument.profile() as prof:
        asyncio.run(serve())
    return prof


@sample
def overlapping():
    def held(source):
        for item in source:
            with record_function("held"):
                yield item

    with instrument.profile() as prof:
        with record_function("outer"):
            first = instrument.begin("first")
        second = instrument.begin("second")
        first.end()
        for _ in IterableWrapper(range(3)).apply(held):
            with record_function("consume"):
                second.end()
    return prof


@sample
def hostile():
    def stall(texts, item):
        if item in texts:
            time.sleep(0.1)
        return item

    pipe = IterableWrapper([*range(60), *HOSTILE]).with_key(str)
    for texts in (HOSTILE[:3], HOSTILE[3:]):  # a stage keeps only five of its slowest calls
        pipe = pipe.map(functools.partial(stall, texts))
    for name in HOSTILE:
        pipe = pipe.map(str).named(name)

    def run():
        with instrument.tags(note=HOSTILE[0], odd=HOSTILE[4]):
            for name in HOSTILE:
                with record_function(name, name):
                    pass
            list(pipe.prefetch(2).named(HOSTILE[1] + " queue"))

    with instrument.profile(record_shapes=True, with_stack=True) as prof:
        thread = threading.Thread(target=run, name=HOSTILE[1])
        thread.start()
        thread.join()
    return prof


@sample
def live():
    with instrument.profile() as prof:
        with record_function("finished"):
            pending = instrument.begin("pending")
        with record_function("running"):
            list(IterableWrapper(range(5)))
            frozen = instrument.Profile.from_capture(prof.capture())
        pending.end()
    return frozen


@sample
def killed():
    script = """if True:
        import os, sys, instrument
        from datapipes import IterableWrapper
        instrument.enable(directory=sys.argv[1])
        with instrument.record_function("finished"):
            pending = instrument.begin("pending")
        list(IterableWrapper(range(9)).map(lambda n: n < 5 or os.kill(os.getpid(), 9)).named("die"))
    """
    directory = os.path.join(_folder.name, "killed")
    assert subprocess.run([sys.executable, "-c", script, directory]).returncode == -signal.SIGKILL
    return instrument.load(directory)


@sample
def dropped():
    prof = recorded(IterableWrapper(range(40_000)).map(abs).batch(100), max_bytes=1 << 19)
    assert prof.dropped
    return prof


@sample
def many_threads():
    with instrument.profile() as prof:
        for _ in range(1000):
            thread = threading.Thread(target=record_function("work")(int))
            thread.start()
            thread.join()
    return prof


@sample
def many_stages():
    def chain():
        return functools.reduce(lambda pipe, _: pipe.map(abs), range(99), IterableWrapper(range(6)))

    return recorded(chain().zip(*(chain() for _ in range(19))))


every = list(SAMPLES)
