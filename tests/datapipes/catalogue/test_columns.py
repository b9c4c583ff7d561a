"""A result takes the place of its input columns, and of no others."""

import pytest

from datapipes import IterableWrapper


def joined(*fields):
    return "".join(fields)


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([0, -1, -2], "aed b c"),
        ([-1, 0, -4], "c d eab"),
        ([0, 0], "aa b c d e"),
        ([4, -1], "a b c d ee"),
        ([0, 1, 1], "abb c d e"),
    ],
)
def test_positions_may_be_negative_or_repeated(kind, columns, expected):
    rows = IterableWrapper([kind("abcde")]).map(joined, columns)
    assert list(rows) == [kind(expected.split())]


def test_keys_may_be_repeated_or_of_several_types():
    rows = IterableWrapper([{"x": "a", 1: "b", "y": "c", "z": "d"}]).map(joined, ["x", 1, "y", "x"])
    assert list(rows) == [{"x": "abca", "z": "d"}]
