"""Damages journals, Parquet files and TFRecords at random: `make fuzz`, outside CI.

A reader must answer with data, a warning, ValueError or OSError, within the caps on time and
memory. The seed of a failure reproduces it: `python tests/fuzz.py SECONDS FIRST_SEED`.
"""

import faulthandler
import itertools
import json
import random
import resource
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pyarrow.parquet as pq
from cases_readers import example, tfrecord_bytes

import export
import instrument
from datapipes import IterableWrapper

STORED = Path(__file__).parent / "export" / "stored" / "1"
SECONDS_A_CASE = 20
MOST_MEGABYTES = 1000
ODD_NUMBERS = [0, 1, -1, 255, 2**15, 2**31, 2**32 - 1, 2**62, 2**63 - 1, -(2**63)]
ODD_VALUES = [*ODD_NUMBERS, 2**70, None, True, 1e300, float("nan"), "", "\ud800", [], [[]], {}]


def damage_bytes(data, chance):
    data = bytearray(data)
    used = [index for index in range(0, len(data), 8) if any(data[index : index + 8])]
    for _ in range(chance.choice([1, 1, 2, 8])):
        at, how = chance.choice(used), chance.random()
        if how < 0.5:
            data[min(at + chance.randrange(8), len(data) - 1)] = chance.randrange(256)
        else:
            data[at : at + 8] = chance.choice(ODD_NUMBERS).to_bytes(8, "little", signed=True)
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.05 else data)


def damage_json(value, chance):
    """Replace one value, somewhere inside, with an odd one or with one of its neighbours."""
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and chance.random() < 0.9:
        damage_json(value[key], chance)
    else:
        neighbours = list(value.values() if isinstance(value, dict) else value)
        value[key] = json.loads(json.dumps(chance.choice(ODD_VALUES + neighbours)))


def exercise(prof, folder):
    prof.report(), prof.stages(), prof.key_averages().table(), prof.diagnose().to_dict()
    export.to_arrow(prof).validate(full=True)
    prof.function_events[:5]
    export.to_parquet(prof, folder / "again.parquet")


def journal(folder, chance):
    run = shutil.copytree(STORED / "run", folder / "run")
    victim = chance.choice([path for path in sorted(run.iterdir()) if path.stat().st_size])
    victim.write_bytes(damage_bytes(victim.read_bytes(), chance))
    exercise(instrument.load(run), folder)


def parquet_bytes(folder, chance):
    (folder / "a.parquet").write_bytes(damage_bytes((STORED / "run.parquet").read_bytes(), chance))
    exercise(export.read_parquet(folder / "a.parquet"), folder)


def parquet_metadata(folder, chance):
    table = pq.read_table(STORED / "run.parquet")
    totals = json.loads(table.schema.metadata[b"pipespan.totals"])
    for _ in range(chance.choice([1, 1, 3])):
        damage_json(totals, chance)
    metadata = table.schema.metadata | {b"pipespan.totals": json.dumps(totals)}
    pq.write_table(table.replace_schema_metadata(metadata), folder / "a.parquet")
    exercise(export.read_parquet(folder / "a.parquet"), folder)


def tfrecord(folder, chance):
    """Half of the time the damage is inside a record whose checksums are right."""
    record = example({"label": [1, 2**40], "weight": [0.5], "text": [b"abc"]})
    data = damage_bytes(tfrecord_bytes([record] * 3), chance)
    if chance.random() < 0.5:
        data = tfrecord_bytes([damage_bytes(record, chance)])
    (folder / "a.tfrecord").write_bytes(data)
    list(IterableWrapper([str(folder / "a.tfrecord")]).open_files("b").load_from_tfrecord())


def main(seconds=120, first_seed=0):
    warnings.simplefilter("ignore")
    targets, deadline = [journal, parquet_bytes, parquet_metadata, tfrecord], time.time() + seconds
    refused = 0
    for seed in itertools.count(first_seed):
        print(f"\rseed {seed}, {refused} refused", end="", flush=True)
        faulthandler.dump_traceback_later(SECONDS_A_CASE, exit=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                targets[seed % len(targets)](Path(folder), random.Random(seed))
            except (ValueError, OSError) as error:
                if folder not in str(error):
                    raise AssertionError("the error does not name the file") from error
                refused += 1
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < MOST_MEGABYTES * 1000
        if time.time() > deadline:
            print("\nno failure")
            return


if __name__ == "__main__":
    faulthandler.enable()
    main(*map(int, sys.argv[1:]))
