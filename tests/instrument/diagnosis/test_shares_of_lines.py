"""A stage's lines, from made-up samples. writing/test_lines.py has what the tracer stores."""

import pytest
from made_up import MS, keeping, plus, profile, serial
from pytest import approx


def sampled(ms_by_name, whole_ms=None):
    """A process that has traced one call, which took `whole_ms` or else as long as its lines."""
    whole_ms = whole_ms or sum(ms for name, ms in ms_by_name.items() if name.startswith("line:"))
    (site,) = serial(1, cpu=whole_ms)
    plus(site, traced_calls=1, traced_ns=whole_ms * MS)
    return keeping([site], "decode", {name: (round(ms * MS), 0) for name, ms in ms_by_name.items()})


def lines(*processes):
    return profile(*processes).stages()[-1].lines


def shares(*processes):
    return [(each.transform or each.line, each.share) for each in lines(*processes)]


def test_each_line_has_its_share_and_the_largest_comes_first():
    assert shares(sampled({"line:1::/a.py": 2, "line:2::/a.py": 6})) == [(2, 0.75), (1, 0.25)]


def test_time_outside_every_line_is_part_of_the_whole():
    assert shares(sampled({"line:1::/a.py": 2, "line:2::/a.py": 6}, 16)) == [(2, 0.375), (1, 0.125)]


def test_the_members_of_a_chain_divide_its_line():
    chain = sampled({"line:1:Flip:/a.py": 2, "line:1:Blur:/a.py": 6, "line:9::/a.py": 8})
    assert shares(chain) == [(9, 0.5), ("Blur", 0.375), ("Flip", 0.125)]


def test_the_samples_of_all_processes_add_up():
    one, other = sampled({"line:1::/a.py": 2, "line:2::/a.py": 6}), sampled({"line:1::/a.py": 8})
    assert shares(one, other) == [(1, 0.625), (2, 0.375)]


@pytest.mark.parametrize(("ms", "listed"), [(0.6, [1, 2]), (0.4, [1])])
def test_a_tiny_line_is_left_out(ms, listed):
    found = lines(sampled({"line:1::/a.py": 100 - ms, "line:2::/a.py": ms}))
    assert [each.line for each in found] == listed


def test_only_the_ten_largest_are_listed():
    found = shares(sampled({f"line:{n}::/a.py": n for n in range(1, 13)}))
    assert found == [(n, approx(n / 78)) for n in range(12, 2, -1)]


@pytest.mark.parametrize(
    ("decode", "load", "inside"),
    [
        (9, 5.1, "tables: decode → pictures: load"),
        (9, 4.9, "tables: decode"),
        (4.9, 4, "tables: format_rows"),
    ],
)
def test_a_librarys_line_names_the_deepest_functions_that_take_most_of_it(decode, load, inside):
    under = {"2:tables.rows:format_rows": 10, "3:tables.rows:decode": decode}
    under["4:pictures:load"] = load
    named = {f"under:{name}:1::/a.py": ms for name, ms in under.items()}
    (line,) = lines(sampled({"line:1::/a.py": 10} | named))
    assert line.remark == f"  (mostly in {inside})"
