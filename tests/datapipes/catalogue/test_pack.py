import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datapipes import IterableWrapper


@given(st.lists(st.integers(0, 12)), st.integers(1, 6), st.booleans(), st.sampled_from([None, -1]))
def test_every_token_is_in_a_row_with_its_document(sizes, length, split, separator):
    documents = [[number] * size for number, size in enumerate(sizes, 1)]
    ended = [[*each, *[-1] * bool(separator)] for each in documents if each]
    rows = list(
        IterableWrapper(documents).pack(length, separator, split=split, pad=0, boundaries=True)
    )
    assert all(len(column) == length for row in rows for column in row.values())
    assert [token for row in rows for token in row["tokens"] if token] == [
        t for d in ended for t in d
    ]
    pieces = []
    for row in rows:
        for token, number, position in zip(*row.values(), strict=True):
            assert bool(token) == bool(number)
            if token:
                pieces += [[]] * (position == 0)
                assert position == len(pieces[-1]) and set(pieces[-1]) <= {
                    max(token, *pieces[-1], 0)
                }
                pieces[-1].append(token)
    if split:
        assert all(all(row["tokens"]) for row in rows[:-1])
    else:
        assert pieces == [d[at : at + length] for d in ended for at in range(0, len(d), length)]


def test_arrays_are_taken_and_the_last_short_row_is_dropped_only_on_request():
    documents = IterableWrapper([np.arange(3), (3, 4)])
    assert list(documents.pack(2)) == [[0, 1], [2, 3], [4]]
    assert list(documents.pack(2, drop_last=True)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("document", ["text", 7, np.ones((1, 2))])
def test_what_is_no_sequence_of_tokens_is_named(document):
    with pytest.raises(TypeError, match=f"not a {type(document).__name__}"):
        list(IterableWrapper([document]).pack(2))
    with pytest.raises(ValueError, match="give a pad token"):
        IterableWrapper([]).pack(2, split=False)
