"""Rows come out as they went in, in whichever format is named."""

import csv
import datetime
import decimal
import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import models
from support.batching import batch, json_rows

ROWS = [
    {"id": "007", "prompt": 'Say "hi", café'},
    {"id": "", "prompt": "two\nlines;\tone\u2028cell"},
]
FORMATS = ["csv", "tsv", "jsonl", "parquet"]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=",\t"[path.suffix == ".tsv"])
            writer.writeheader()
            writer.writerows(rows)


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return json_rows(path)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=",\t"[path.suffix == ".tsv"]))


def reciting(here, text):
    folder = models.save_recital(here / "recital", list(text.encode()))
    return folder, "--tokenizer", "bytes", "-n", len(text)


@pytest.mark.parametrize(("source", "output"), list(itertools.product(FORMATS, FORMATS)))
def test_any_format_becomes_any_other(here, source, output):
    write(here / f"in.{source}", ROWS)
    assert batch(*reciting(here, 'A"\r,B\nZ'), f"in.{source}", "-o", f"out.{output}") == 0
    added = {"answer": 'A"\r,B\nZ', "finish_reason": "length", "error": None}
    added |= {"error": ""} if output in ("csv", "tsv") else {}
    assert read(here / f"out.{output}") == [row | added for row in ROWS]


def test_json_too_deep_for_parquet_goes_on_as_text(here):
    (here / "in.jsonl").write_text(f'{{"prompt": "a", "deep": {"[" * 90}1{"]" * 90}}}')
    assert batch(*reciting(here, "Z"), "in.jsonl", "-o", "out.parquet") == 0
    value = read(here / "out.parquet")[0]["deep"]
    for _ in range(32):
        (value,) = value
    assert value == "[" * 58 + "1" + "]" * 58


def test_text_has_one_line_for_each_row(here):
    (here / "in.jsonl").write_text('{"prompt": "a"}\n{}\n{"prompt": "b"}\n')
    assert batch(*reciting(here, "\\d\nZ"), "in.jsonl", "-o", "out.txt") == 1
    assert (here / "out.txt").read_text() == "\\d\\nZ\n\n\\d\\nZ\n"


def test_parquet_keeps_every_type(here, model):
    columns = {
        "prompt": pa.array(["a", "b", "a"] * 200).dictionary_encode(),
        "small": pa.array([1, None, 3] * 200, pa.int8()),
        "when": pa.array([1, 2, 3] * 200, pa.timestamp("ns", "UTC")),
        "price": [decimal.Decimal("1.50")] * 600,
        "day": [datetime.date(2020, 1, 2)] * 600,
        "blob": [b"\xff"] * 600,
        "nested": [{"a": [1.5, None]}] * 600,
    }
    pq.write_table(pa.table(columns, metadata={"k": "v"}), "in.parquet", row_group_size=280)
    for output in ("out.parquet", "out.jsonl"):
        assert batch(*model, "in.parquet", "-o", output, "-n", 1) == 0
    before, after = pq.read_table("in.parquet"), pq.read_table("out.parquet")
    assert after.select(list(columns)).schema.equals(before.schema, check_metadata=True)
    assert after.select(list(columns)).to_pylist() == before.to_pylist()
    assert after.schema.field("error").type == pa.string()
    first = json_rows(here / "out.jsonl")[0]
    names = "small", "price", "day", "blob", "nested"
    assert [first[name] for name in names] == [1, "1.50", "2020-01-02", "/w==", {"a": [1.5, None]}]


def test_json_keeps_numbers_that_no_float_holds(here, model):
    own = '{"prompt":"a","x":1.10,"y":0.12345678901234567890123,"z":1e999'
    (here / "in.jsonl").write_text(own + " }\n")
    assert batch(*model, "in.jsonl", "-o", "out.jsonl", "-n", 1) == 0
    assert (here / "out.jsonl").read_text().startswith(own + ', "answer": ')


def test_json_gets_parquet_types_from_all_of_its_rows(here, model):
    early = {"prompt": "a", "n": 1, "mixed": 1, "big": 2**53 + 1, "list": [], "object": {"a": 1}}
    late = {"prompt": "a", "n": 0.5, "mixed": "x", "big": 0.5, "list": [2], "object": {"b": True}}
    odd = {"none": {}, "huge": 2**70, "half": "\ud800"}
    write(here / "in.jsonl", [early] * 300 + [late | odd])
    assert batch(*model, "in.jsonl", "-o", "out.parquet", "-n", 1, "--logprobs", 1) == 0
    first, *_, last = read(here / "out.parquet")
    assert [first[name] for name in early] == ["a", 1, "1", str(2**53 + 1), [], {"a": 1, "b": None}]
    assert [last[name] for name in late] == ["a", 0.5, "x", "0.5", [2], {"a": None, "b": True}]
    assert [last[name] for name in odd] == ["{}", str(2**70), "\\ud800"]
    assert last["logprobs"][0]["alternatives"][0]["logprob"] < 0


@pytest.mark.parametrize("output", ["out.csv", "out.tsv"])
def test_no_cell_is_a_formula_and_numbers_stay_numbers(here, output):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1", "\uff1d1", "- item"]
    plain = ["-5", "+1.5e-3", "-0,5", "-12%", "a=b", "-", -5, -0.25]
    write(here / "in.jsonl", [{"prompt": "a", "=name": cell} for cell in formulas + plain])
    assert batch(*reciting(here, "=B2"), "in.jsonl", "-o", output) == 0
    rows = read(here / output)
    assert [row["'=name"] for row in rows] == [f"'{x}" for x in formulas] + list(map(str, plain))
    assert {row["answer"] for row in rows} == {"'=B2"}


def test_the_inputs_columns_keep_their_names(here, capsys):
    row = {"prompt": "a", "Answer": "gold", "answer_2": "old", "error": "none"}
    write(here / "in.csv", [row])
    assert batch(*reciting(here, "OK"), "in.csv", "-o", "out.jsonl") == 0
    added = {"answer_3": "OK", "finish_reason": "length", "error_2": None}
    assert read(here / "out.jsonl") == [row | added]
    assert "the new one is answer_3" in capsys.readouterr().err


def test_a_file_from_a_spreadsheet_gives_the_same_bytes(here, model):
    (here / "clean.csv").write_bytes(b'id,Prompt\n1,"a, b"\n2,"c\nd"\n')
    (here / "saved.csv").write_bytes(b'\xef\xbb\xbfid; Prompt \r\n1;a, b\r\n;\r\n2;"c\r\nd"\r\n')
    for name in ("clean", "saved"):
        assert batch(*model, f"{name}.csv", "-o", f"{name}.out.csv", "-n", 4, "--seed", 1) == 0
    assert (here / "saved.out.csv").read_bytes() == (here / "clean.out.csv").read_bytes()
