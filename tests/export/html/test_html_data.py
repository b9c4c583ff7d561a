import base64
import gzip
import json
import random

import pyarrow as pa
import view_samples as samples
from hypothesis import given
from hypothesis import strategies as st

import export
from datapipes import IterableWrapper
from export.html import timeline
from export.html.bins import Coverage
from export.html.graph import lay_out
from export.html.selection import Selection

times = st.integers(0, 999)
intervals = st.tuples(times, times).map(sorted)


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), intervals), min_size=1)))
def test_coverage_is_the_overlap_with_each_bin(batches):
    coverage, covered = Coverage(rows=3, count=10, duration=999), [0] * 30
    for batch in batches:
        coverage.add(*map(pa.array, zip(*((row, *span) for row, span in batch), strict=True)))
        for row, (start, end) in batch:
            for index in range(10):
                covered[10 * row + index] += max(
                    0, min(end, 100 * index + 100) - max(start, 100 * index)
                )
    assert coverage.percentages().to_pylist() == [min(100, ns) for ns in covered]


@given(st.lists(intervals, min_size=30), st.lists(times, min_size=1, max_size=3))
def test_a_selection_has_all_spans_of_its_periods_and_the_longest(spans, moments):
    selection = Selection(moments, room=12)
    rows = [{"span_id": id, "start": start, "end": end} for id, (start, end) in enumerate(spans)]
    for batch in pa.Table.from_pylist(rows).to_batches(max_chunksize=10):
        selection.add(pa.table(batch))
    table, periods = selection.spans(12)
    kept = table["span_id"].to_pylist()
    assert len(kept) == len(set(kept)) <= 15
    fourth = sorted(end - start for start, end in spans)[-4]
    for id, (start, end) in enumerate(spans):
        if end - start > fourth or any(start <= to and since <= end for since, to in periods):
            assert id in kept


@given(st.lists(st.lists(st.integers(0, 7), unique=True), min_size=8, max_size=8), st.booleans())
def test_no_two_stages_share_a_cell_and_items_flow_to_the_right(edges, acyclic):
    inputs = {
        str(node): [str(each) for each in sources if each < node or not acyclic]
        for node, sources in enumerate(edges)
    }
    layout = lay_out(inputs, inputs)
    assert len(set(layout.cells.values())) == 8
    if acyclic:
        assert len(layout.edges) == sum(map(len, inputs.values()))
        assert all(layout.cells[a][0] < layout.cells[b][0] for a, b, _ in layout.edges)


def test_occupancy_is_the_mean_and_peak_of_what_was_found():
    found = export.to_arrow(samples.threads()).select(["name", "occupancy"]).drop_null().to_pylist()
    ready = [row["occupancy"] for row in found if row["name"] == "Prefetcher"]
    capture = samples.in_batches_of(50, samples.threads()).capture()
    series = timeline.Timeline(capture, [], [], ["Prefetcher"]).occupancy()["Prefetcher"]
    assert max(peak for _, _, peak in series) == max(ready)
    assert all(min(ready) <= mean <= peak for _, mean, peak in series)


def test_the_favoured_rows_are_the_last_to_go(monkeypatch):
    monkeypatch.setattr(timeline, "MOST_THREADS", 1)
    monkeypatch.setattr(timeline, "MOST_ROWS", 1)
    packed = timeline.Timeline(samples.threads().capture(), [], ["IterableWrapper"], []).packed()
    data = json.loads(gzip.decompress(base64.b64decode(packed)))
    assert [(each["name"], each["rows"]) for each in data["threads"]] == [
        ("prefetch", ["IterableWrapper"])
    ]


def test_keys_that_do_not_compress_leave_the_page_under_5_mb(tmp_path):
    draw = random.Random(0)
    pipe = IterableWrapper(range(100_000)).with_key(lambda _: draw.randbytes(75).hex())
    assert 1e6 < export.to_html(samples.recorded(pipe), tmp_path / "a.html").stat().st_size < 5e6
