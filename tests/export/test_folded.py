import collections

import pytest
import view_samples as samples

import export


@pytest.fixture
def folded(tmp_path):
    def read(prof):
        text = export.to_folded(prof, tmp_path / "run.folded").read_text("utf-8")
        lines = [line.rpartition(" ") for line in text.splitlines()]
        weights = {stack: int(ns) for stack, _, ns in lines}
        assert len(weights) == len(lines)
        return weights

    return read


def by_walking_up(prof):
    rows = {row["span_id"]: row for row in export.to_arrow(prof).to_pylist()}
    weights = collections.Counter()
    for row in rows.values():
        names, above = [], row
        while above:
            names.append(above["name"])
            above = rows.get(above["parent_id"])
        weights[";".join(reversed(names))] += row["self_ns"] or 0
    return +weights


@pytest.mark.parametrize("name", [n for n in samples.every if n not in ("summary", "hostile")])
def test_each_stack_has_the_self_time_of_its_spans(name, folded):
    prof = samples.SAMPLES[name]()
    assert folded(prof) == by_walking_up(prof)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", ["tasks", "overlapping", "forks", "killed"])
def test_a_parent_may_be_in_an_earlier_or_a_later_batch(name, rows, folded):
    prof = samples.SAMPLES[name]()
    assert folded(samples.in_batches_of(rows, prof)) == by_walking_up(prof)


def test_a_span_whose_parent_is_lost_is_a_root(folded):
    prof = samples.rewritten(samples.forks(), lambda batch: [batch.slice(0, 2)])
    assert folded(prof) == by_walking_up(prof)
    assert folded(prof).keys().isdisjoint(folded(samples.forks()))


def test_summary_mode_has_the_same_stacks_from_its_totals(folded):
    weights = folded(samples.summary())
    assert weights.keys() == folded(samples.threads()).keys()
    leaves = {stack.rpartition(";")[2]: ns for stack, ns in weights.items()}
    assert {row.name: row.self_ns for row in samples.summary().stages()}.items() < leaves.items()


def test_no_name_adds_a_frame_or_a_line(folded):
    weights = folded(samples.hostile())
    stages = len(samples.HOSTILE) + 3  # with the source and the two that stall
    assert max(stack.count(";") for stack in weights) == stages - 1
    assert r"\x23semi\x3bcolon\nnewline\ttab\r\x00\x1b[31m\u2028" in weights
    assert r"é😀 \ud800" in weights
