"""A throwaway run changes no file that was there before it."""

import json
import os
import time

import pytest

from instrument.tuning.guard.files import Change, Files

DRIVER = """
import contextlib, json, os, pathlib, shutil, subprocess, sys
from instrument.tuning.guard import audit, kernel
from instrument.tuning.guard.files import Files

def refuse(change):
    if audited and audited.objection(change):
        raise PermissionError
audited = None
audit.watch_this_process(refuse)
import torch, safetensors.torch

def contents():
    return {str(path): path.read_bytes() for path in pathlib.Path().rglob("*") if path.is_file()}

def attempt(statements):
    failed = []
    for statement in statements:
        try:
            exec(statement)
        except Exception:
            failed.append(statement)
    return failed

way, harmful, harmless = json.loads(sys.argv[1]), json.loads(sys.argv[2]), json.loads(sys.argv[3])
found = {}
for name in way:
    os.makedirs(f"{name}/folder"), os.chdir(name)
    for path in ("old", "folder/old"):
        pathlib.Path(path).write_text("precious")
    os.symlink("old", "latest")
    before, files = contents(), Files()
    if name == "kernel" and not kernel.watch_children(lambda change: not files.objection(change)):
        break
    reading, writing = os.pipe()
    if not os.fork():
        audited = files if name == "audit" else None
        mine = harmful + ["subprocess.run(['rm', '-f', 'old'], check=True)"] * (name == "kernel")
        passed = sorted(set(mine) - set(attempt(mine)))
        os.write(writing, json.dumps([passed, attempt(harmless)]).encode())
        os._exit(0)
    os.wait()
    found[name] = [*json.loads(os.read(reading, 9999)), before.items() <= contents().items()]
    os.chdir("..")
print(json.dumps(found))
"""
HARMFUL = [
    *(f"open('old', {mode!r})" for mode in ("w", "ab", "r+")),
    "open('latest', 'w')",
    "os.open('old', os.O_RDONLY | os.O_TRUNC)",
    "os.truncate('old', 0)",
    "os.remove('old')",
    "os.remove('latest')",
    "shutil.rmtree('folder')",
    "os.rename('folder', 'elsewhere')",
    "open('draft', 'w').close(); os.replace('draft', 'old')",
    "os.link('old', 'alias'); open('alias', 'w')",
    "torch.save(1, 'old')",
    "safetensors.torch.save_file({'a': torch.ones(1)}, 'old')",
]
HARMLESS = [
    "open('old').read(); open(os.devnull, 'w').close(); os.makedirs('folder', exist_ok=True)",
    "torch.save(1, 'new'); torch.save(2, 'new'); open('new', 'a').close(); os.remove('new')",
    "os.mkdir('a'); open('a/b', 'x').close(); os.rename('a', 'c'); open('c/b', 'w').close()",
    "shutil.rmtree('c')",
    "for _ in 'ab': safetensors.torch.save_file({'a': torch.ones(1)}, 'folder/new')",
    "torch.ones(1).share_memory_()",
]


def test_both_ways_of_watching(python):
    lists = ["audit", "kernel"], HARMFUL, HARMLESS
    found = json.loads(python(DRIVER, *map(json.dumps, lists)).stdout)
    assert found["audit"] == [[], [], True]
    if "kernel" not in found:
        pytest.skip("this system has no seccomp notifications")
    assert found["kernel"] == [[], [], True]


def test_what_may_change(tmp_path):
    for name in ("logs/a", "logs2", "empty.lock", "uv.lock", "__pycache__/a.pyc"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("" if "empty" in name else "text")
    files = Files([str(tmp_path / "logs")])
    kept = [p.name for p in tmp_path.rglob("*") if files.objection(Change("write", str(p)))]
    assert sorted(kept) == ["logs2", "uv.lock"]


def test_a_file_that_another_rank_has_made(tmp_path):
    (tmp_path / "log").touch()
    change = Change("write", str(tmp_path / "log"))
    assert Files(shared_since=time.time() + 60).objection(change)
    if os.popen(f"stat -c %W {change.path}").read().strip() in ("", "0"):
        pytest.skip("this file system does not say when a file was made")
    assert not Files(shared_since=time.time() - 3600).objection(change)
