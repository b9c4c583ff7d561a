"""Mixing by size, packing records, and what a resume makes again or accepts."""

import json
import random
import shutil
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

import instrument
from datapipes import FileLister, IterableWrapper, ResumeError, SampleMultiplexer, accepting


def resumed(build, state):
    items = iter(build())
    items.load_state_dict(json.loads(json.dumps(state)))
    return items


def long_and_short(weights=(0.1, 0.9), **options):
    sources = IterableWrapper([["long"] * 1000]).cycle(), IterableWrapper([["short"] * 10]).cycle()
    return SampleMultiplexer(dict(zip(sources, weights, strict=True)), seed=0, **options)


def share_of_long(documents):
    tokens = [token for document in documents for token in document]
    return tokens.count("long") / len(tokens)


@pytest.mark.parametrize(
    ("size", "said"), [(None, "92% and 8% of their length"), (len, "10% and 90% of their size")]
)
def test_the_report_shows_the_mix_that_came(size, said):
    with instrument.profile() as prof:
        documents = list(islice(long_and_short(size=size), 64 * 400))
    [text] = [each.text for each in prof.diagnose().findings if each.kind == "mix"]
    assert said in text and text in " ".join(prof.report().split())
    assert f"{share_of_long(documents):.0%}" == said[:3]


@pytest.mark.parametrize("size", [None, len])
def test_new_weights_apply_from_where_the_mix_stood(size):
    def build(*weights):
        return lambda: long_and_short(weights, size=size).shuffle(buffer_size=50, seed=0)

    items = iter(build(1, 1e9)())
    assert share_of_long(islice(items, 3000)) < 0.04
    with accepting("weights"):
        again = resumed(build(1e9, 1), items.state_dict())
    held, first_turn = 50, size is len  # with nothing owed, each source has one
    assert sum(each[0] == "short" for each in islice(again, 2000)) == held + first_turn


def test_a_mix_that_is_replayed_takes_no_other_weights():
    from the_law import Own

    items = iter(Own(long_and_short()))
    next(items)
    with accepting("weights"), pytest.raises(ResumeError, match="would replay"):
        resumed(lambda: Own(long_and_short((1, 1))), items.state_dict())


def test_sizes_that_change_at_random_are_refused():
    def build():
        sources = (IterableWrapper(range(999)) for _ in range(2))
        mix = SampleMultiplexer(dict.fromkeys(sources, 1), size=lambda _: random.random() ** 9)
        return mix.shuffle(buffer_size=100)

    random.seed(0)
    items = iter(build())
    list(islice(items, 900))
    with pytest.raises(ResumeError, match="decides otherwise"):
        list(resumed(build, items.state_dict()))


lengths = st.lists(st.integers(0, 12), max_size=20)
manners = st.fixed_dictionaries({"split": st.booleans(), "boundaries": st.booleans()})


@given(lengths=lengths, options=manners)
def test_each_field_is_packed_as_it_would_be_alone(lengths, options):
    records = [{"ids": [*range(n)], "mask": (n,) * n, "name": "text"} for n in lengths]
    ends, pads = {"ids": 98, "mask": 1}, {"ids": 99, "mask": 0}
    rows = list(IterableWrapper(records).pack(5, ends, pad=pads, fields=[*ends], **options))
    for field in ends:
        alone = IterableWrapper([each[field] for each in records])
        alone = list(alone.pack(5, ends[field], pad=pads[field], **options))
        if options["boundaries"]:
            assert [row["positions"] for row in rows] == [row["positions"] for row in alone]
            alone = [row["tokens"] for row in alone]
        assert [row[field] for row in rows] == alone


@pytest.mark.parametrize(
    ("records", "options", "text"),
    [
        ([{"a": [1], "b": [1, 2]}], {}, "fields of one length"),
        ([{"a": [1], "b": "x"}], {}, "the field 'b'.*fields="),
        ([{"a": [1]}, {"b": [1]}], {}, "and then"),
        ([{"a": [1], "b": [1]}], {"separator": 0}, "separator must be a dict"),
        ([{"a": [1], "b": [1]}], {"pad": {"a": 0}}, "pad must be a dict"),
        ([{"positions": [1]}], {"boundaries": True}, "overwrite"),
    ],
)
def test_records_that_cannot_be_packed(records, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        list(IterableWrapper(records).pack(4, **options))


@given(seed=st.integers(0, 999), longest=st.sampled_from([3, 9, 40]), options=manners)
def test_packed_rows_in_a_shuffle_resume_again_and_again(seed, longest, options):
    draw = random.Random(seed)
    documents = [[n] * draw.randint(0, longest) for n in range(2000 // longest)]
    ahead = draw.choice([0, 0, 3])

    def build():
        rows = IterableWrapper(documents).shuffle(buffer_size=5, seed=1).pack(8, pad=-1, **options)
        rows = (rows.prefetch(ahead) if ahead else rows.map(str)).shuffle(buffer_size=16, seed=2)
        return rows.shuffle(buffer_size=3, seed=0) if seed % 3 else rows

    whole, found, items = list(build()), [], iter(build())
    while len(found) < len(whole):
        found += [next(items) for _ in range(min(draw.randint(0, 30), len(whole) - len(found)))]
        items = resumed(build, items.state_dict())
    assert found + list(items) == whole


def test_a_resume_tokenizes_about_one_buffer_again():
    def tokenize(document):
        calls.append(document)
        return [document] * 15

    def build():
        rows = IterableWrapper(range(10**6)).map(tokenize).pack(16, separator=0)
        return rows.shuffle(buffer_size=1000, seed=0)

    calls, items = [], iter(build())
    for _ in range(2):
        list(islice(items, 20_100))
        state, due, calls = items.state_dict(), next(items), []
        items = resumed(build, state)
        assert next(items) == due and 1000 < len(calls) < 1130 and len(json.dumps(state)) < 6000


@pytest.mark.parametrize("stage", [lambda pipe: pipe.pack(5), lambda pipe: pipe.unbatch()])
@pytest.mark.parametrize("change", ["order", "length", "values"])
def test_an_input_that_was_given_in_part_must_keep_its_places(stage, change):
    def document(number):
        tokens = [*range(100 * number, 100 * number + 7)]
        others = {"order": tokens[::-1], "length": tokens[1:], "values": [-1, *tokens[1:]]}
        return others[change] if is_resumed else tokens

    def build():
        return stage(IterableWrapper(range(9)).map(document))

    is_resumed, items = False, iter(build())
    list(islice(items, 3))
    is_resumed, state = True, items.state_dict()
    if change == "values":
        assert len(list(resumed(build, state))) == len(list(items))
    else:
        with pytest.raises(ResumeError, match="changes items at random"):
            list(resumed(build, state))


@pytest.mark.parametrize("wrapped", [False, True])
def test_only_the_same_files_are_known_in_another_folder(tmp_path, wrapped):
    def build(name):
        folder = tmp_path / name
        files = IterableWrapper(sorted(folder.iterdir())) if wrapped else FileLister(folder)
        return lambda: files.map(str).open_files().readlines(return_path=False)

    for name, letters in (("train", "abcd"), ("valid", "wxyz")):
        (tmp_path / name).mkdir()
        for shard in range(2):
            (tmp_path / name / f"{shard}.txt").write_text("\n".join(letters[2 * shard :][:2]))
    items = iter(build("train")())
    next(items)
    state = items.state_dict()
    shutil.move(tmp_path / "train", tmp_path / "moved")
    assert list(resumed(build("moved"), state)) == ["b", "c", "d"]
    with pytest.raises(ResumeError, match=r'another folder.*accepting\("folder"\)'):
        resumed(build("valid"), state)
    with accepting("folder"):
        assert list(resumed(build("valid"), state)) == ["x", "y", "z"]
