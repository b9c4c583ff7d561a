"""Adds the folder of a release. Build a clean checkout of it in place, and run from `tests`:

    PYTHONPATH=/path/to/checkout python -m released.write_release

A profile names torch's own files, so put a link to site-packages with a neutral name on that path
too. A folder is never written again: it stands for what users have. Of an earlier release,
delete what only the latest needs: `api.json`, `orders.json`, `pipelines.json` and `files`.
Then set `LATEST` in stored.py.
"""

import bz2
import gzip
import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import cases_readers
import pyarrow.parquet as pq
from released import api, orders, states, stored
from torchdata.stateful_dataloader import StatefulDataLoader

import export
import instrument

CHECKOUT = Path(instrument.__file__).parent.parent


def main():
    if git("status", "--porcelain", "--untracked-files=no"):
        sys.exit(f"{CHECKOUT} has uncommitted changes, so it is no release")
    target = stored.HERE / git("rev-parse", "--short=7", "HEAD")
    if target.exists():
        sys.exit(f"{target} exists already")
    system, host, *rest = os.uname()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        with mock.patch("os.uname", return_value=os.uname_result((system, "node", *rest))):
            pipelines = imported_without_a_path("pipelines")
            write_profiles(imported_without_a_path("training"))
            write_behaviours(pipelines)
            write_states()
            save("cache", stored.files_from(pipelines.cached(pipelines.parts)))
            save("orders", orders.in_one_process())
            save("api", api.documented(Path(), CHECKOUT))
        refuse_traces_of(host, scratch, str(CHECKOUT), str(stored.HERE), sys.prefix)
        shutil.copytree(scratch, target)
    target.chmod(0o755)
    print(f"wrote {target} with {CHECKOUT}")


def git(*arguments):
    return subprocess.check_output(["git", "-C", CHECKOUT, *arguments], text=True).strip()


def imported_without_a_path(name):
    """Stages keep the file name of the code that built them, which an import makes absolute."""
    module = sys.modules[f"released.{name}"] = types.ModuleType(f"released.{name}")
    exec(compile((stored.HERE / f"{name}.py").read_text(), f"{name}.py", "exec"), vars(module))
    return module


def write_profiles(training):
    trace = training.train(12, directory="run", record_shapes=True, profile_memory=True)
    export.to_parquet(trace, "trace.parquet")
    save("trace", stored.contents(trace))
    with tempfile.TemporaryDirectory() as runs:
        for number in range(3):
            with orders.rank(number, of=3):
                training.train(72, directory=runs, mode="summary")
        summary = instrument.load(runs)
        export.to_parquet(summary, "summary.parquet")
        save("summary", stored.contents(summary))


def write_behaviours(pipelines):
    text, members = b"first\nsecond\n", [("0.cls", b"1"), ("0.txt", b"one"), ("1.txt", b"two")]
    files = {
        "a.txt": text,
        "a.csv": b"id,text\n1,a\n2,b\n",
        "a.json": b'{"a": [1, 2]}',
        "a.jsonl": b'[1]\n{"b": 2}\n',
        "b.bz2": bz2.compress(text),
        "b.gz": gzip.compress(text, mtime=0),
        "b.xz": lzma.compress(text),
        "c.tar": cases_readers.tar_bytes(members),
        "c.zip": cases_readers.zip_bytes(members),
        "d.parquet": cases_readers.parquet_bytes({"id": [1, 2]}),
        "d.tfrecord": cases_readers.tfrecord_bytes([cases_readers.example({"id": [b"1"]})]),
    }
    cases_readers.written(Path("files"), files)
    save("pipelines", pipelines.behaviours())
    for folder in ("made", "saved"):
        shutil.rmtree(folder, ignore_errors=True)


def write_states():
    cases_readers.written(Path("shards"), {k: v.encode() for k, v in states.FILES.items()})
    save("states", {job: states.taken(job, StatefulDataLoader) for job in states.JOBS})


def save(name, value):
    depth = 2 if name in ("api", "trace", "summary", "states") else 1
    Path(f"{name}.json").write_text(as_lines(value, depth) + "\n")


def as_lines(value, depth):
    """JSON with a line for each entry, to be small and yet readable in a diff."""
    if not depth or not isinstance(value, dict):
        return json.dumps(value, separators=(",", ":"))
    lines = (f"{json.dumps(key)}: {as_lines(inner, depth - 1)}" for key, inner in value.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def refuse_traces_of(*words):
    for path in filter(Path.is_file, Path().rglob("*")):
        data = path.read_bytes()
        if path.suffix == ".parquet":
            data += repr(pq.read_table(path).to_pydict()).encode()
        if found := [word for word in words if word.encode() in data]:
            sys.exit(f"{path} would give away {found}")


if __name__ == "__main__":
    main()
