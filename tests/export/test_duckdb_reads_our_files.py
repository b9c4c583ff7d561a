import duckdb
import pytest
from workloads import identity

import export
import instrument
from datapipes import IterableWrapper


@pytest.mark.parametrize(("target", "pattern"), [("a.parquet", "a.parquet"), ("parts/", "parts/*")])
def test_it_gets_the_counts_of_stages(tmp_path, target, pattern):
    with instrument.profile() as prof, instrument.tags(note='é😀"'):
        list(IterableWrapper(range(60)).parallel_map(identity, 2, "process").batch(4))
    export.to_parquet(prof, f"{tmp_path}/{target}")
    spans = duckdb.read_parquet(f"{tmp_path}/{pattern}")
    found = spans.filter("stage_id is not null").aggregate(
        "name, count(*) filter (outcome = 'ok'), sum(self_ns), sum(duration_ns)"
    )
    expected = {(stage.name, stage.items, stage.self_ns, stage.total_ns) for stage in prof.stages()}
    assert set(found.fetchall()) == expected
    assert spans.aggregate("min(tags->>'note')").fetchall() == [('é😀"',)]
