"""Files of rows, clean and as people save them."""

import datetime
import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dunnock import DunnockError
from dunnock.tools.rows import as_text, find_column, lines, read_rows

ROWS = [
    {"id": "1", "prompt": 'Say "hi", café'},
    {"id": "2", "prompt": "two\nlines; one cell"},
]
CLEAN = 'id,prompt\n1,"Say ""hi"", café"\n2,"two\nlines; one cell"\n'
SEMICOLONS = 'id;prompt\n1;"Say ""hi"", café"\n2;"two\nlines; one cell"\n'


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(path)

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        SEMICOLONS,
        "\ufeffsep=;\r\n" + SEMICOLONS,
        "\n,\n" + CLEAN.replace("\n2", "\n\n,\n  \n2") + ",\n\n",
        CLEAN.replace("id,prompt", " id ,prompt\xa0"),
        'id, prompt\n1, "Say ""hi"", café"\n2, "two\nlines; one cell"\n',
        'id,prompt\n1, "Say ""hi"", café"\n2, "two\nlines; one cell"\n',
        ',id,prompt,,\n,1,"Say ""hi"", café",,\n,2,"two\nlines; one cell"\n',
        'id\tprompt\n1\tSay "hi", café\n2\t"two\nlines; one cell"\n',
    ],
)
def test_csv_reads_the_same_however_it_is_saved(read, content):
    table = read("in.CSV", content)
    assert (table.columns, table.count) == (("id", "prompt"), 2)
    assert [(row.values, row.fault) for row in table] == [(row, None) for row in ROWS]


def test_the_rows_settle_a_header_with_two_kinds_of_divider(read):
    assert read("in.csv", "name, in full;prompt\na;b\nc;d\n").columns == ("name, in full", "prompt")


def test_commas_in_a_single_column_are_text(read):
    table = read("in.csv", 'prompt\nHello, you\n"a; ""b"""\n')
    assert [row.values["prompt"] for row in table] == ["Hello, you", 'a; "b"']


@pytest.mark.parametrize(
    "content",
    [
        "prompt,\nHello, you\nplain,\n",
        "prompt,\n1,000 birds\nplain\n",
        "id,prompt,\n1,Hello,you,\n2,plain,\n",
    ],
)
def test_a_headers_last_delimiter_cuts_no_prompt_short(read, content):
    cut, whole = read("in.csv", content)
    assert "Quote any cell" in cut.fault
    assert (whole.values["prompt"], whole.fault) == ("plain", None)


def test_a_spreadsheets_last_column_needs_no_name(read):
    table = read("in.csv", "prompt,\na,note\nb,\n")
    assert [row.values for row in table] == [{"prompt": "a", "": "note"}, {"prompt": "b", "": ""}]


def test_a_row_may_leave_out_its_last_cells(read, caplog):
    rows = list(read("in.csv", "id;prompt;notes\n1;a;x\n2;b, c\n3\n"))
    assert [row.values for row in rows[1:]] == [{"id": "2", "prompt": "b, c"}, {"id": "3"}]
    assert {row.fault for row in rows} == {None}
    assert "fewer cells than its header, first at line 3" in caplog.text


def test_a_space_before_a_cell_is_text_unless_quotes_follow_it(read):
    table = read("in.csv", 'id,prompt\n1, a\n2,"b, ""c"""\n3, "No" she said\n')
    assert [row.values["prompt"] for row in table] == [" a", 'b, "c"', ' "No" she said']
    *_, last = read("in.csv", "id,prompt\n" + "1,a\n" * 99 + '2, "b"\n')
    assert last.values["prompt"] == "b"


def test_quotes_are_text_in_a_tsv_that_does_not_quote(read):
    table = read("in.tsv", 'id\tprompt\n1\t"Whole"\n2\t"No," she said\n3\t"open\n')
    assert [row.values["prompt"] for row in table] == ['"Whole"', '"No," she said', '"open']


def test_a_bad_csv_row_spoils_no_other(read):
    content = b'id,prompt\nid,prompt\n2,a,b\n3,"open\n4,caf\xe9\n5,"fine, too"\n6,"open\n7,last\n'
    rows = list(read("in.csv", content))
    assert [row.number for row in rows] == [2, 3, 4, 5, 6, 7, 8]
    causes = ["repeats the header", "3 cells", "quote", "UTF-8", None, "quote", None]
    for row, cause in zip(rows, causes, strict=True):
        assert cause in row.fault if cause else row.fault is None
    assert [rows[n].values["prompt"] for n in (3, 4, 6)] == ["caf\ufffd", "fine, too", "last"]


def test_text_has_one_row_for_each_line_that_is_not_blank(read):
    table = read("in.txt", "\ufeff one \r\n\r\n \ntwo\u2028still\x0ctwo")
    assert [(row.number, row.values) for row in table] == [
        (1, {"prompt": " one "}),
        (4, {"prompt": "two\u2028still\x0ctwo"}),
    ]


def test_json_lines_keep_their_types_and_bad_lines_their_place(read):
    deep = [f'{{"a": {"[" * n}{"]" * n}}}' for n in (200, 100_000)]
    content = ['{"a": 1}', "", '{"a": ', "[1]", '{"a": 1, "a": 2}', *deep, '{"b": [true, null]}']
    table = read("in.jsonl", "\r\n".join(content))
    assert (table.columns, table.count) == (("a", "b"), 7)
    first, *bad, last = table
    assert (first.values, last.values, last.number) == ({"a": 1}, {"b": [True, None]}, 8)
    for row, cause in zip(bad, ["valid JSON", "object", "twice", "deep", "deep"], strict=True):
        assert cause in row.fault


def test_a_line_past_the_limit_is_one_bad_row(read):
    long = "x" * (2 * lines.LONGEST_ROW + 5)
    rows = list(read("in.txt", f"a\n{long}\nb\n"))
    assert [row.values for row in rows] == [{"prompt": "a"}, {}, {"prompt": "b"}]
    assert "longer than" in rows[1].fault


def test_parquet_gives_python_values(tmp_path):
    columns = {
        "prompt": pa.array([b"fine", b"caf\xe9"]).view(pa.string()),
        "day": [datetime.date(2020, 1, 2), None],
        "price": [decimal.Decimal("1.50"), None],
        "tags": [["a"], []],
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet", row_group_size=1)
    table = read_rows(tmp_path / "in.parquet")
    good, bad = table
    assert list(map(as_text, good.values.values())) == ["fine", "2020-01-02", "1.50", '["a"]']
    assert (table.place(bad.number), "UTF-8" in bad.fault) == ("Row 2", True)


def test_a_time_zone_that_the_machine_lacks_spoils_only_its_rows(tmp_path):
    times = pa.array([1, None], pa.timestamp("s", "Nowhere/Town"))
    pq.write_table(pa.table({"prompt": ["a", "b"], "at": times}), tmp_path / "in.parquet")
    bad, good = read_rows(tmp_path / "in.parquet")
    assert ("time zone" in bad.fault, good.fault) == (True, None)


@pytest.mark.parametrize(
    ("name", "clean"),
    [
        ("txt", "é one\ntwo\n"),
        ("jsonl", '{"prompt": "é one"}\n{"prompt": "two"}\n'),
        ("tsv", "prompt\tid\né one\t1\ntwo\t2\n"),
    ],
)
def test_other_formats_read_the_same_however_they_are_saved(read, name, clean):
    for content in (clean, "\ufeff" + clean.replace("\n", "\r\n"), clean.rstrip()):
        rows = read(f"mes données.{name}", content)
        assert [(r.values["prompt"], r.fault) for r in rows] == [("é one", None), ("two", None)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", CLEAN.encode("utf-16"), "UTF-16"),
        ("in.txt", "hello".encode("utf-16-le"), "UTF-16"),
        ("in.csv", "café,prompt\n1,2\n".encode("cp1252"), "Save the file as UTF-8"),
        ("in.csv", "a,a\n1,2\n", "two columns named 'a'"),
        ("in.csv", "a,b;c\n1,2;3\n", "sep="),
        ("in.csv", "id,prompt\n", "no rows below its header"),
        ("in.csv", "", "no rows"),
        ("in.jsonl", "\n", "no rows"),
        ("in.json", '[\n{"a": 1},\n{"a": 2}\n]', "not JSON Lines"),
        ("in.json", '[{"a": 1}]', "not JSON Lines"),
        ("in.parquet", "PAR1 and no more", "cannot be read as Parquet"),
        ("in.xlsx", "PK", "no format of rows"),
        ("in.csv", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, name, content, cause):
    with pytest.raises(DunnockError, match=cause):
        read(name, content)


def test_a_column_is_found_whatever_its_case(read):
    table = read("in.csv", "PROMPT,Text,text\n1,2,3\n")
    assert [find_column(table, name) for name in (" prompt", "text")] == ["PROMPT", "text"]
    with pytest.raises(DunnockError, match="could mean any"):
        find_column(table, "TEXT")
    with pytest.raises(DunnockError, match=r"Did you mean prompt\? Use --x\."):
        find_column(table, "promt", "Use --x.")
