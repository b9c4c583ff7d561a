"""The guard must be able to fail."""

import pytest
from released import api
from released.changes import assert_kept, breaks
from released.stored import LATEST, expected

import datapipes.iter
import instrument


def between(old, new):
    described = ({"f": api.parameters(eval(f"lambda {text}: None"))} for text in (old, new))
    return list(breaks(*described))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a, b=1", "a, b=1"),
        ("a", "a, b=None"),
        ("a", "a=1"),
        ("a", "a, *args, **kwargs"),
        ("a, *, b=1, c=2", "a, *, d=0, c=2, b=1"),
        ("a, *, b=1", "a, c=2, *, b=1"),
        ("a, /, *args, **kwargs", "b, /, *rest, c=1, **options"),
    ],
)
def test_a_signature_may_grow(old, new):
    assert between(old, new) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a, b=1", "a", "b was removed"),
        ("a, b=1", "a, c=1", "b was removed"),
        ("a, **options", "a", "options was removed"),
        ("a, b", "b, a", "a moved from position 0 to 1"),
        ("a, b=1", "a, c=0, b=1", "b moved from position 1 to 2"),
        ("a, *rest", "a, b=1, *rest", "rest moved from position 1 to 2"),
        ("a=1", "*, a=1", "a was positional or keyword, is keyword-only"),
        ("a", "a, /", "a was removed"),
        ("a=1", "a=2", "a had the default 1, has 2"),
        ("a=0", "a=False", "a had the default 0, has False"),
        ("a=list", "a=tuple", "a had the default list, has tuple"),
        ("a=None", "a", "a had the default None, has none"),
        ("a", "a, b", "b is new and required"),
        ("a", "a, *, b", "b is new and required"),
    ],
)
def test_a_change_that_breaks_a_call_is_named(old, new, message):
    assert f"f: parameter {message}" in between(old, new)


def test_keys_may_be_added_at_any_depth():
    assert_kept({"a": [{"b": 0.3}]}, {"a": [{"b": 0.1 + 0.2, "c": 2}], "d": 3})


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({}, "a: removed"),
        ({"a": {"c": [1, 2]}}, "a > b: removed"),
        ({"a": None}, "a: was {'b': [1, 2]}, is None"),
        ({"a": {"b": [1, 3]}}, "a > b[1]: was 2, is 3"),
        ({"a": {"b": [True, 2]}}, "a > b[0]: was 1, is True"),
        ({"a": {"b": [1, 2, 3]}}, "a > b: was [1, 2], is [1, 2, 3]"),
    ],
)
def test_a_removed_key_or_changed_value_is_named(new, message):
    with pytest.raises(AssertionError) as failure:
        assert_kept({"a": {"b": [1, 2]}}, new)
    assert str(failure.value).splitlines()[1:] == [message]


def test_damage_to_the_real_api_is_named(monkeypatch):
    monkeypatch.delattr(instrument, "tags")
    monkeypatch.delattr(instrument.Profile, "step")
    monkeypatch.setattr(datapipes.iter.Header.__init__, "__defaults__", (11,))
    monkeypatch.setattr(api.pipespan.commands["top"], "params", [])
    now = {name: api.SECTIONS[name](LATEST) for name in ("names", "chained_methods", "command")}
    assert set(breaks(expected(LATEST, "api"), now)) >= {
        "names > instrument.tags: removed",
        "names > instrument.Profile > members > step: removed",
        "chained_methods > IterDataPipe.header: parameter limit had the default 10, has 11",
        "command > pipespan top: parameter --once was removed",
    }
