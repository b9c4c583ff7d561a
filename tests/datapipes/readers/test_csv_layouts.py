import csv
import io
from itertools import islice

import pytest
from cases_readers import source, written
from hypothesis import given
from hypothesis import strategies as st

from datapipes import FileFormatError

CLEAN = [{"id": "1", "name": "Ann", "city": "Oslo"}, {"id": "2", "name": "Bo", "city": "Rome"}]
CAPTIONS = {"a": "dog", "b": "2019", "c": "cat"}
TABLE = "id,name,city\n1,Ann,Oslo\n2,Bo,Rome\n"


def records(text, **options):
    return list(source("a.csv", text.encode()).parse_csv_as_dict(**options))


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        f"\n\n{TABLE}\n,,\n  \n",
        TABLE.replace("\n", "\n\n"),
        TABLE.replace("\n", ",,\n"),
        TABLE.replace("Oslo", "Oslo,"),
        TABLE.replace(",", ", "),
        f"People\n{TABLE}",
        f"People,,\n,,\n{TABLE}",
        f"# Exported: 2024\n# By: me\n{TABLE}",
        f"Exported,2024-05-01\n\n{TABLE}",
        f"Exported,2024-05-01\n{TABLE}",
        f"Source,Census,\n\nUpdated,2024-01-01,\n\n{TABLE}",
        f"People\n{TABLE.replace(',', ', ')}",
        f"sep=,\n{TABLE}",
    ],
)
def test_layouts_read_like_the_clean_table(text, delimiter):
    assert records(text.replace(",", delimiter)) == CLEAN


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("title", ["People, 2024", "People; all", '"A, B"', "One, two, 3, 4"])
def test_a_title_may_hold_punctuation(title, delimiter):
    assert records(f"{title}\n{TABLE.replace(',', delimiter)}") == CLEAN


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b\n1,5;2,5", [{"a": "1,5", "b": "2,5"}]),
        ("price, EUR;b\n1,5;2", [{"price, EUR": "1,5", "b": "2"}]),
        ('"a,b";"c"\n"1,2";"3"', [{"a,b": "1,2", "c": "3"}]),
        ("id,x|y\n1,a|b", [{"id": "1", "x|y": "a|b"}]),
        ("id,tags\n1,a;b;c\n2,d;e;f", [{"id": "1", "tags": "a;b;c"}, {"id": "2", "tags": "d;e;f"}]),
        ('name\nAnn\n""\n"Bo, jr"', [{"name": "Ann"}, {"name": ""}, {"name": "Bo, jr"}]),
        ("x, y\na,dog\nb,2019\nc,cat", [{"x": x, "y": y} for x, y in CAPTIONS.items()]),
        ("X, Y\na,b", [{"X": "a", "Y": "b"}]),
        ("a,b\n\n1,2\n3,4", [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]),
        ("a,b,c\n\nx,y,z\nu,v,w", [{"a": "x", "b": "y", "c": "z"}, {"a": "u", "b": "v", "c": "w"}]),
        (",n,m\nA,NA,NA\nB,1,2", [{"": "A", "n": "NA", "m": "NA"}, {"": "B", "n": "1", "m": "2"}]),
        ('name\n""\nAnn', [{"name": ""}, {"name": "Ann"}]),
        (",0,1\nx,a,b", [{"": "x", "0": "a", "1": "b"}]),
        ("Pets\n\nname,kind\nRex,dog", [{"name": "Rex", "kind": "dog"}]),
        (",,n\nA,x,1", [{"Unnamed: 0": "A", "Unnamed: 1": "x", "n": "1"}]),
        ("a,,b,\n1,2,3,4", [{"a": "1", "Unnamed: 1": "2", "b": "3", "Unnamed: 3": "4"}]),
        (",a\n0,x\n1,y", [{"": "0", "a": "x"}, {"": "1", "a": "y"}]),
        ("a,b\n,1", [{"a": "", "b": "1"}]),
        ("Output\nland;2019;2020\nNO;1;2", [{"land": "NO", "2019": "1", "2020": "2"}]),
        ("a,b\n", []),
        ("", []),
    ],
)
def test_data_is_not_taken_for_layout(text, expected):
    assert records(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'{TABLE}3,"two\nlines",x\n4,Cy\n', "line 6: the row has 2 fields.*has 3.*restval="),
        (f"Title\n\n{TABLE}3,Cy,Bern,extra\n", "line 6: the row has 4 fields.*restkey="),
        ("name,city\nAnn,Oslo,NO\nBo,Rome,IT\n", "line 1: .*title or the header"),
        ("name,city\n\nAnn,Oslo,47\nBo,Rome,39\n", "line 3: the row has 3 fields"),
        ("text\nhello, world\nbye, now\n", "line 1: .*title or the header"),
        ("name\nAnn,3\nBo,4\n", "line 2: the row has 2 fields"),
        (f'{TABLE}3,"Cy,Bern\n4,Di,Riga\n', "line 4: a quote in this row is never closed"),
        (f'{TABLE}3,"Cy" jr,Bern\n', "line 4: .*QUOTE_NONE"),
        ("\na,b,a\n1,2,3\n", "line 2: two columns are named 'a'"),
        ("Scores\nAnn;1\nBo;2\n", "line 1: this may be a title .*skip_lines="),
        ("a,b;c\n1,2;3\n", "line 1: both ',' and ';' .*delimiter="),
    ],
)
def test_broken_and_ambiguous_files_are_refused(text, message):
    with pytest.raises(FileFormatError, match=f"'a.csv', {message}"):
        records(text)


def test_explicit_arguments_win():
    assert records("a;b\n1;2", delimiter=",", skip_lines=0) == [{"a;b": "1;2"}]
    assert records("a,b;c\n1,2;3", delimiter=";") == [{"a,b": "1,2", "c": "3"}]
    assert records("a,b\tc\n1,2\t3", dialect="excel-tab") == [{"a,b": "1,2", "c": "3"}]
    assert records("x,y\na,b\n1,2", skip_lines=1) == [{"a": "1", "b": "2"}]
    assert records("T\na,b", skip_lines=0, restkey="more") == [{"T": "a", "more": ["b"]}]
    assert records("1;2\n3", fieldnames=["a", "b"], restval=None)[1] == {"a": "3", "b": None}
    assert records("a;b", fieldnames=["text"]) == [{"text": "a;b"}]
    assert records("a, b\n1, 2", skipinitialspace=False) == [{"a": "1", " b": " 2"}]
    assert records("a,b\n,", skip_blank_rows=False) == [{"a": "", "b": ""}]
    assert records('a\tb\n"1\t2', quoting=csv.QUOTE_NONE) == [{"a": '"1', "b": "2"}]
    assert records('"a","b"\n0,0', quoting=csv.QUOTE_NONNUMERIC) == [{"a": 0.0, "b": 0.0}]


def test_a_cell_that_is_no_number_is_located_and_the_stream_s_own_error_passes():
    with pytest.raises(FileFormatError, match=r"line 2: could not convert .*'x'"):
        records('"a"\nx', quoting=csv.QUOTE_NONNUMERIC)
    (closed := io.BytesIO()).close()
    with pytest.raises(ValueError, match=r"^I/O operation on closed file"):
        list(source("a", b"", lambda _: closed).parse_csv())


def test_a_field_may_be_very_long_and_the_global_limit_stays():
    limit, field = csv.field_size_limit(), "long\n" * 100_000
    assert records(f'a;b\n1;"{field}"') == [{"a": "1", "b": field}]
    assert csv.field_size_limit() == limit < len(field)


def test_parse_csv_keeps_titles_and_ragged_rows():
    def rows(**options):
        return list(source("a", b"T\n\na;b,c\n,\n").parse_csv(**options))

    assert rows() == [["T"], ["a;b", "c"]]
    assert rows(skip_blank_rows=False) == [["T"], [], ["a;b", "c"], ["", ""]]


@pytest.mark.parametrize("text", ["id;price\n1;1,50\n", "Prices\nid;price\n1;2\n", "1;a\n2;b\n"])
def test_parse_csv_does_not_cut_a_file_with_another_delimiter_at_commas(text):
    with pytest.raises(FileFormatError, match="pass delimiter=';'"):
        list(source("a", text.encode()).parse_csv())
    rows = source("a", text.encode()).parse_csv(delimiter=",")
    assert list(rows) == list(csv.reader(text.splitlines()))


@pytest.mark.parametrize("header", [b"id, name", b"id, name|title"])
def test_parse_csv_does_not_cut_a_quoted_field_after_a_space(header):
    data = header + b'\n1, Ann\n2, "Bo, jr"\n'
    with pytest.raises(FileFormatError, match=r"line 3: .*skipinitialspace=True"):
        list(source("a", data).parse_csv())
    assert list(source("a", data).parse_csv(skipinitialspace=True))[2] == ["2", "Bo, jr"]


cells = st.text('ab1 ,;\t|"\n\r', max_size=5)


@given(st.lists(st.tuples(cells, cells, cells), max_size=40), st.sampled_from(",;\t|"))
def test_what_the_csv_module_writes_is_read_back(rows, delimiter):
    names = ("x", "y", "z")
    csv.writer(file := io.StringIO(newline=""), delimiter=delimiter).writerows([names, *rows])
    expected = [dict(zip(names, row, strict=True)) for row in rows]
    assert records(file.getvalue(), skip_blank_rows=False, quoting=csv.QUOTE_MINIMAL) == expected
    try:
        assert records(file.getvalue(), skip_blank_rows=False) == expected
    except FileFormatError as error:
        assert delimiter in "\t|" and "each look like a row" in str(error)


def test_a_header_may_end_in_an_empty_name():
    assert records("city,\nOslo,59") == [{"city": "Oslo", "": "59"}]
    assert records("city,\nOslo,north", skip_lines=0) == [{"city": "Oslo", "": "north"}]


@pytest.mark.parametrize(
    "text",
    [
        "City,\nOslo,north\nRome,south",
        "name,city\n\nAnn,Oslo,NO\nBo,Rome,IT",
        "id,\nA,B\n1,2",
        "Genres\nAction|Comedy\nDrama|Romance",
        "tags\na|b\nc|d",
        f"One, two, three\n{TABLE}",
        "Pets, by name\nname,kind\nRex,dog",
        "Exported,2024-05-01\n\nid,name\n1,Ann",
        "Left,,Right,\nx,y,z,w\n1,2,3,4",
        "Scores,,\nid,0,1\na,2,3",
        "Names\n\nname\nAnn",
        'All names\n""\nname\nAnn',
        "# Exported: 2024\nname\nAnn",
        "```csv\nname\nAnn\n```",
        "Source,Census\n\nname,kind\nRex,dog",
        "Source,Census\nx,y\n1,2\n3,4",
        "Report\nSource,Census\nx,y\n1,2\n3,4\n5,6",
        "Exported,2024-05-01\nname,kind\nRex,dog",
        "Report\nSource,Census\n\nid,name\n1,Ann\n2,Bo\n3,Cy",
        f"a,b\n1,2\n\n{TABLE}",
    ],
)
def test_a_title_that_could_be_the_header_is_refused(text):
    with pytest.raises(FileFormatError, match=r"line 1: .*title or the header.*skip_lines=0"):
        records(text)


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize(
    "texts", [['"It was late.', "Nobody came.", 'We left."'], ['"Go."', "No."]]
)
def test_quotes_that_may_be_text_are_refused(texts, delimiter):
    rows = [["path", "text"], *[["a.mp3", "Plain."]] * 40, *(["b.mp3", text] for text in texts)]
    data = "\n".join(map(delimiter.join, rows))
    with pytest.raises(FileFormatError, match=r"line 42: .*QUOTE_NONE"):
        records(data)
    with pytest.raises(FileFormatError, match=r"line 42: .*QUOTE_NONE"):
        list(source("a", data.encode()).parse_csv(delimiter=delimiter))
    assert [row["text"] for row in records(data, quoting=csv.QUOTE_NONE)[40:]] == texts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_tabs_with_quotes_as_csv_writes_them_are_read(quoting):
    rows = [["a", "b", "c"], ["1", "two\nlines", "x"], ["2", 'say "so"', "a\ttab"]]
    csv.writer(file := io.StringIO(), delimiter="\t", quoting=quoting).writerows(rows)
    assert [list(row.values()) for row in records(file.getvalue())] == rows[1:]


@pytest.mark.parametrize("method", ["parse_csv", "parse_csv_as_dict"])
@pytest.mark.parametrize("header", ["a\tb", '"a"\t"b"'])
def test_quotes_are_judged_alike_after_a_resume(tmp_path, method, header):
    data = (f"{header}\n" + f"1\t{'2' * 1000}\n" * 200 + '3\t"x"\n').encode()
    pipe = getattr(written(tmp_path, {"a.tsv": data}).open_files(), method)(delimiter="\t")
    first, resumed = iter(pipe), iter(pipe)
    assert len(list(islice(first, 150))) == 150
    resumed.load_state_dict(first.state_dict())
    if '"' in header:
        assert list(resumed) == list(first)
    else:
        with pytest.raises(FileFormatError, match=r"line 202: .*QUOTE_NONE"):
            list(resumed)


@pytest.mark.filterwarnings("error")
def test_a_title_above_a_clear_table_needs_no_warning():
    assert records(f"People,,\n{TABLE}") == CLEAN
