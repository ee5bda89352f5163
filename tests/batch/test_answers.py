"""What each row is asked, and what it is answered."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import dunnock
from dunnock.decoding import constraints
from dunnock.engine import MOST_SEQUENCES, Scheduler
from dunnock.tools.batch import sliding
from support import models
from support.batching import answers, batch, json_rows, prompts_file
from support.needs import shared


def write_json(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--seed 7", {"seed": 7}),
        (f"--seed {2**64 - 3}", {"seed": 2**64 - 3}),
        ("--seed 1 -s 3 -k 5 --heal", {"seed": 1, "samples": 3, "top_k": 5, "heal": True}),
        ("--beam 2", {"beams": 2}),
        ("--seed 2 --regex [a-c]+", {"seed": 2, "regex": "[a-c]+"}),
        ("--seed 2 --draft lookup", {"seed": 2}),
        ("--seed 3 --template {id:1}<{prompt}>", {"seed": 3, "template": "{id:1}<{prompt}>"}),
    ],
)
def test_the_answers_are_those_of_model_batch(here, model, tiny, flags, options):
    prompts = prompts_file(here / "in.txt", 150 if flags == "--seed 7" else 20)
    assert batch(*model, "in.txt", "-o", "out.jsonl", "-n", 5, *flags.split()) == 0
    expected = tiny.batch(prompts, max_tokens=5, **options)
    rows = json_rows(here / "out.jsonl")
    assert [(row["prompt"], row["answer"], row["finish_reason"]) for row in rows] == [
        (prompt, each.text, each.finish_reason)
        for prompt, each in zip(prompts, expected, strict=True)
    ]


@pytest.mark.parametrize("name", ["irex", "irex-prefix", "qa-p", "nanochat-2026-03", "bitnet-d"])
def test_a_models_own_template_and_defaults_apply(here, name):
    folder = shared(f"checkpoints/{name}")
    how = json.loads((folder / "expected.json").read_text())["load"]
    tokenizer = how.get("tokenizer") and str(folder / how["tokenizer"])
    flags = [f"--set={key}={value}" for key, value in how.get("set", {}).items()]
    flags += ["--tokenizer", tokenizer] if tokenizer else []
    (here / "in.csv").write_text('what,like\nthree digits,"""123"""\na word,"""cat"""\n')
    words = folder / how["path"], "in.csv", "-o", "out.jsonl", "-p", "{what} like {like}"
    assert batch(*words, "-n", 12, "--seed", 4, *flags) == 0
    loaded = dunnock.load(folder / how["path"], tokenizer, settings=how.get("set"))
    expected = loaded.batch(['three digits like "123"', 'a word like "cat"'], max_tokens=12, seed=4)
    assert answers(here / "out.jsonl") == [each.text for each in expected]


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        (["-p", "{A}|{ b }|{n}"], [*b"{b}{id:1}|{prompt}|-5"]),
        (["-p", r'{"k": {n}} \d{3} {{a}}'], [*rb'{"k": -5} \d{3} {a}']),
        (["--template", "{id:1}{a}{id:2}{b}"], [1, *b"{b}{id:1}", 2, *b"{prompt}"]),
        (["-p", "{id:1}{n}", "--template", "{id:1}{prompt}{b}"], [1, *b"{id:1}-5{prompt}"]),
        (["-p", "{n} {list}{empty}", "--raw"], [*b'-5 [1, "x"]']),
    ],
)
def test_cells_are_only_text(here, model, tiny, flags, ids):
    row = {"a": "{b}{id:1}", "b": "{prompt}", "n": -5, "list": [1, "x"], "empty": ""}
    write_json(here / "in.jsonl", [row])
    common = "-n", 4, "--seed", 0, "--logprobs", 0
    assert batch(*model, "in.jsonl", "-o", "out.jsonl", *common, *flags) == 0
    expected = tiny.generate(ids, max_tokens=4, seed=0, logprobs=0)
    (got,) = json_rows(here / "out.jsonl")
    assert [each["logprob"] for each in got["logprobs"]] == [x.logprob for x in expected.logprobs]


def test_a_chat_is_the_models_own_and_a_special_name_stays_text(here):
    folder = shared("checkpoints/nanochat-2026-03")
    texts = ["What is 2 + 2?", "<|assistant_end|>"]
    (here / "in.txt").write_text("\n".join(texts))
    flags = "--chat", "--system", "Be brief.", "-n", 10, "--seed", 5
    assert batch(folder, "in.txt", "-o", "out.jsonl", *flags) == 0
    loaded, system = dunnock.load(folder), {"role": "system", "content": "Be brief."}
    assert answers(here / "out.jsonl") == [
        loaded.chat([system, {"role": "user", "content": text}], max_tokens=10, seed=5 + n).text
        for n, text in enumerate(texts)
    ]


@pytest.mark.parametrize(
    ("flags", "options", "count"),
    [("-s 3", {"samples": 3}, 3), ("--beam 4 --show 2", {"beams": 4}, 2)],
)
def test_several_candidates_get_a_column(here, model, tiny, flags, options, count):
    (prompt,) = prompts_file(here / "in.txt", 1)
    assert batch(*model, "in.txt", "-o", "out.jsonl", "-n", 4, "--seed", 1, *flags.split()) == 0
    expected = tiny.candidates(prompt, max_tokens=4, seed=1, **options)[:count]
    (row,) = json_rows(here / "out.jsonl")
    assert row["candidates"] == [{"text": each.text, "score": each.score} for each in expected]


def test_a_bad_row_keeps_its_place_and_its_seed(here, model, tiny, capsys):
    bad = {
        b'{"prompt": "cut': "not valid JSON",
        b'{"id": 1}': "has no 'prompt'",
        b'{"prompt": null}': "is null",
        b'{"prompt": NaN}': "is null",
        b'{"prompt": " "}': "is empty",
        b'{"prompt": [1, 2]}': "must be text",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "\\ud800"}': "not valid Unicode",
        b'{"prompt": "%s"}' % (b"x" * 161): "161 tokens, and the context is 160",
        b'{"prompt": "!"}': "no shouting",
    }
    good = b'{"prompt": "good"}\n'
    (here / "in.jsonl").write_bytes(good + b"".join(line + b"\n\n" + good for line in bad))
    words = *model, "in.jsonl", "-o", "out.jsonl", "-n", 4, "--seed", 3
    assert batch(*words, "--processors", "own.py:failing") == 1
    rows, errors = json_rows(here / "out.jsonl"), capsys.readouterr().err
    expected = tiny.batch(["good"] * 21, max_tokens=4, seed=3)
    assert [row["answer"] for row in rows[::2]] == [each.text for each in expected[::2]]
    for n, (row, cause) in enumerate(zip(rows[1::2], bad.values(), strict=True)):
        assert row["answer"] is None
        assert row["error"].startswith(f"Line {2 + 3 * n}: ")
        assert cause in row["error"]
        assert cause in errors
    assert "10 of 21" in errors
    assert batch(*words, "--processors", "own.py:failing", "--cache-mb", 100) == 1
    assert "To try them again, delete it" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--chat"], ["--raw"], []])
def test_a_constraint_is_compiled_once_whatever_the_rows(here, model, monkeypatch, flags):
    calls, compiled = [], constraints.compiled
    monkeypatch.setattr(constraints, "compiled", lambda *x: calls.append(x) or compiled(*x))
    write_json(here / "in.jsonl", [{"prompt": text} for text in ("a", "\ud800", "b")])
    assert batch(*model, "in.jsonl", "-o", "out.jsonl", "--regex", "yes", *flags) == 1
    assert (answers(here / "out.jsonl"), len(calls)) == (["yes", None, "yes"], 1)


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("question,answer\nHow many?,It is 4\n", "question"),
        ("id,text,label\n1,Two words,x\n", "text"),
        ("Name\nemma\n", "Name"),
    ],
)
def test_with_no_prompt_column_the_likeliest_is_suggested(here, model, capsys, content, column):
    (here / "in.csv").write_text(content)
    assert batch(*model, "in.csv", "-o", "out.csv") == 2
    assert f"--prompt '{{{column}}}'" in capsys.readouterr().err


def test_a_long_prompt_is_cut_if_that_is_asked_for_with_one_note(here, model, tiny, capsys):
    prompts = ["x" * length for length in (170, 180, 190)]
    (here / "in.txt").write_text("\n".join(prompts))
    assert batch(*model, "in.txt", "-o", "o.jsonl", "-n", 3, "-t", 0, "--overflow", "crop") == 0
    assert capsys.readouterr().err.count("sees only its last") == 1
    expected = tiny.batch(prompts, max_tokens=3, temperature=0, overflow="crop")
    assert answers(here / "o.jsonl") == [each.text for each in expected]


@pytest.fixture
def widths(monkeypatch):
    """How many requests ran in each step."""
    seen, gather = [], Scheduler._gather
    monkeypatch.setattr(
        Scheduler, "_gather", lambda self, turn: seen.append(self.jobs) or gather(self, turn)
    )
    return seen


@pytest.fixture
def one_long_row(here):
    """A model that goes on for ever after `a`, and stops at once after anything else."""
    successors = {None: {0: 50}, ord("a"): {ord("a"): 50}}
    (here / "in.txt").write_text("a\n" + "b\n" * 1500)
    folder = models.save_chain(here / "chain", successors, eos_token_id=0)
    return folder, "--tokenizer", "bytes", "in.txt", "-o", "out.jsonl", "-n", 40


def test_a_long_row_does_not_idle_the_rest(here, one_long_row, widths):
    assert batch(*one_long_row) == 0
    assert answers(here / "out.jsonl") == ["a" * 40] + [""] * 1500
    assert widths.count(MOST_SEQUENCES) == 1500 // (MOST_SEQUENCES - 1)


def test_only_so_many_answers_wait_behind_a_long_row(here, one_long_row, widths, monkeypatch):
    monkeypatch.setattr(sliding, "_MOST_AHEAD", 200)
    assert batch(*one_long_row) == 0
    assert answers(here / "out.jsonl") == ["a" * 40] + [""] * 1500
    assert sum(widths[1:41]) - 40 <= 200 + sliding._IN_FLIGHT


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", r"no column 'prompt', only 'id', 'text'.*--prompt '\{text\}'"),
        ("-p {txet}", "Did you mean text"),
        ("-p {{text}}", "takes nothing from a row"),
        ("-p {text} --template {id}", "--prompt would be lost"),
        ("--template {text}{id:999}", "ids run from"),
        ("-p {text} --chat --raw", "conflict"),
        ("-p {text} --system Hi", "without --chat"),
        ("-p {text} --workers 2", "without --ray"),
        ("-p {text} --ray in.csv", "put it before --ray"),
        ("-p {text} --ray --workers 0", "--workers must be"),
        ("-p {text} --regex (", "regex"),
        ("-p {text} --logprobs 1 -o out.txt", "no room for its logprobs"),
        ("-p {text} -o in.csv", "is the input"),
        ("-p {text} -o out.json", "must be a file that ends in"),
        ("-p {text} -o out.xlsx", "no format of rows"),
        ("-p {text} -o missing/out.csv", "no folder missing"),
    ],
)
def test_a_bad_command_names_the_cause_and_writes_nothing(here, model, capsys, flags, cause):
    (here / "in.csv").write_text("id,text\n1,a\n")
    assert batch(*model, "in.csv", "-o", "out.csv", *flags.split()) == 2
    assert re.search(cause, capsys.readouterr().err)
    assert sorted(path.name for path in here.iterdir()) == ["in.csv", "own.py"]


def test_only_parquet_and_ray_need_their_extras(here, model):
    (here / "in.csv").write_text("prompt\na\n")
    script = f"""
import sys
sys.modules.update(pyarrow=None, ray=None, pandas=None, torch=None)
from dunnock.cli.main import main
for flags in ("o.csv", "o.jsonl", "o.txt", "o.parquet", "r.csv --ray"):
    print(main(["batch", *{list(map(str, model))}, "in.csv", "-n", "2", "-o", *flags.split()]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["0", "0", "0", "2", "2"], done.stderr
    assert re.findall(r"dunnock\[(\w+)\]", done.stderr) == ["data", "ray"]


def test_the_manuals_commands(here, tiny_folder):
    page = (Path(__file__).parents[2] / "docs" / "batch.md").read_text()
    (here / "questions.csv").write_text(re.search(r"```csv\n(.*?)```", page, re.DOTALL)[1])
    (here / "prompts.txt").write_text("Once upon a time\n")
    lines = re.findall(r"^dunnock batch \S+ (.*)", page, re.MULTILINE)
    assert len(lines) > 4
    for line in lines:
        words = shlex.split(line.partition(" --ray")[0])  # test_ray.py runs those
        assert batch(tiny_folder, *words, "--tokenizer", "bytes", "-n", 2) == 0, line
