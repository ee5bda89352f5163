"""Exact match on prompts and answers."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from support import evaluating, models
from support.needs import shared

PAIRS = [("1+a", "12"), ("two\nlines a", "12"), ("b", "x,y"), ("and b", "wrong")]


def write_jsonl(path, pairs):
    path.write_text("".join(json.dumps({"prompt": p, "answer": a}) + "\n" for p, a in pairs))
    return path


@pytest.fixture
def oracle(tmp_path):
    """It answers " 12" after an a, "x,y" after a b, and lines of 5 for ever after a c."""
    steps = zip(b"a 12bx,yc5\n", b" 12\0x,y\x005\n5", strict=True)
    chain = {before: {after: 50} for before, after in steps}
    return models.save_chain(tmp_path / "oracle", chain, eos_token_id=0), "--tokenizer", "bytes"


def counts(result):
    return result["matched"], result["rows"], result["bad_rows"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", None),
        ("a.parquet", None),
        ("a.csv", 'prompt,answer\n1+a,12\n"two\nlines a",12\nb,"x,y"\nand b,wrong\n'),
        (
            "A.CSV",
            '\ufeffAnswer;PROMPT\r\n12;1+a\r\n\r\n12;"two\r\nlines a"\r\n;\r\nx,y;b\r\nwrong;and b',
        ),
    ],
    ids=["jsonl", "parquet", "csv", "spreadsheet"],
)
def test_every_format_gives_the_same(results, oracle, tmp_path, name, content):
    path = tmp_path / name
    if content:
        path.write_bytes(content.encode())
    elif name == "a.jsonl":
        write_jsonl(path, PAIRS)
    else:
        rows = [{"prompt": p, "answer": a} for p, a in PAIRS]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    miss, result = results(*oracle, path, "--misses")
    assert (result["exact_match"], *counts(result)) == (0.75, 3, 4, 0)
    assert (miss["prompt"], miss["expected"], miss["got"]) == ("and b", ["wrong"], "x,y")


def test_numbers_and_several_right_answers(results, oracle, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [("a", 12), ("a", ["twelve", " 12\n"]), ("a", 0)])
    path.write_text(path.read_text() + '{"prompt": "a", "answer": 2.50}\n')
    *misses, result = results(*oracle, path, "--misses")
    assert [miss["expected"] for miss in misses] == [["0"], ["2.50"]]
    assert counts(result) == (2, 4, 0)
    floats = pyarrow.table({"prompt": ["a"] * 3, "answer": [12.0, 12.5, float("nan")]})
    pyarrow.parquet.write_table(floats, tmp_path / "a.parquet")
    assert counts(results(*oracle, tmp_path / "a.parquet", status=1)[0]) == (1, 2, 1)


def test_bad_rows_are_reported_in_their_place(run_eval, results, oracle, tmp_path):
    rows = [("a", "12"), ("a", None), ("a", "13"), ("", "12"), ("a", {}), ("a", []), ("\ud800", 1)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    path.write_text(path.read_text() + '{"prompt": \n{"prompt": "b", "answer": "x,y"}')
    *rows, result = results(*oracle, path, "--misses", status=1)
    assert [(row["row"], "error" in row) for row in rows] == [(n, n != 3) for n in range(2, 9)]
    assert counts(result) == (2, 3, 6)
    _, output, errors = run_eval(*oracle, path, "--misses", "--quiet")
    assert errors.startswith("dunnock: Line 2: Its 'answer' is empty or missing.\n")
    assert "Line 8: It is not valid JSON" in errors
    assert output.startswith("Line 3: 'a'\n  expected '13'\n  got      '12'\nExact match  66.67%\n")


def test_an_answer_that_runs_on(run_eval, results, oracle, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [("c", 5)])
    _, output, errors = run_eval(*oracle, path, "-n", 5, "--misses")
    assert r"got      '5\n5\n5' (cut off: length)" in output
    assert "Say where an answer ends with --stop" in errors
    assert counts(results(*oracle, path, "--stop", "\n")[0]) == (1, 1, 0)


def test_it_is_greedy_whatever_the_model_prefers(results, tiny_copy, tiny_reference, tmp_path):
    models.edit_json(tiny_copy / "generation_config.json", do_sample=True, temperature=2)
    prompts = [f"Row {number}" for number in range(20)]
    greedy = [models.reference_greedy(tiny_reference, list(p.encode()), 3) for p in prompts]
    path = write_jsonl(tmp_path / "a.jsonl", [(prompt, "never this") for prompt in prompts])
    *misses, _ = results(tiny_copy, path, "--tokenizer", "bytes", "-n", 3, "--misses")
    assert [m["got"] for m in misses] == [bytes(g).decode(errors="replace").strip() for g in greedy]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["-k", 5], {"top_k": 5, "seed": 0}),
        (["-t", 1, "--seed", 9], {"temperature": 1, "seed": 9}),
        (["--beams", 2], {"beams": 2}),
        (["--beams", 2, "-k", 3], {"beams": 3}),
        (["-s", 3], {"samples": 3, "seed": 0}),
        (["--template", "Q: {prompt}"], {"template": "Q: {prompt}", "temperature": 0}),
    ],
)
def test_options_give_what_a_batch_gives(results, tiny, tiny_folder, tmp_path, flags, options):
    prompts = [str(number) for number in range(200 if options.get("seed") else 9)]
    texts = [each.text for each in tiny.batch(prompts, max_tokens=2, **options)]
    path = write_jsonl(tmp_path / "a.jsonl", [(prompt, "never this") for prompt in prompts])
    *misses, _ = results(tiny_folder, path, "--tokenizer", "bytes", "-n", 2, "--misses", *flags)
    assert [miss["got"] for miss in misses] == [text.strip() for text in texts]


def test_chat(results, tmp_path):
    reference, tokenizer = evaluating.save_with_tokenizer(tmp_path, "gpt2")
    turns = [{"role": "system", "content": "it"}, {"role": "user", "content": "the ferry"}]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    reply = tokenizer.decode(models.reference_greedy(reference, ids, 6))
    path = write_jsonl(tmp_path / "a.jsonl", [("the ferry", reply)])
    assert results(tmp_path, path, "-n", 6, "--chat", "--system", "it")[0]["matched"] == 1
    assert results(tmp_path, path, "-n", 6)[0]["matched"] == 0


@pytest.mark.parametrize("name", ["irex", "irex-prefix"])
def test_a_models_template_beams_and_ranking_stay(results, tmp_path, name):
    folder = shared(f"checkpoints/{name}")
    requests = json.loads((folder / "expected.json").read_text())["requests"]
    best = write_jsonl(tmp_path / "a.jsonl", [(r["text"], r["best"][0]) for r in requests])
    greedy = write_jsonl(tmp_path / "b.jsonl", [(r["text"], r["greedy"]) for r in requests])
    assert results(folder, best)[0]["exact_match"] == 1
    assert results(folder, best, "-k", 3)[0]["exact_match"] == 1  # under beams it is no top-k
    assert results(folder, greedy, "-t", 0)[0]["exact_match"] == 1
    assert results(folder, greedy, "-t", 0, "--raw")[0]["exact_match"] < 1


def test_other_columns(results, refusal, oracle, tmp_path):
    (path := tmp_path / "a.csv").write_text("Question,Gold\na,12\n")
    assert "as in --prompt" in refusal(*oracle, path)
    columns = "--prompt", "Q: {question}", "--answer-column"
    assert counts(results(*oracle, path, *columns, "gold")[0]) == (1, 1, 0)
    assert "both in the prompt and the answer" in refusal(*oracle, path, *columns, "Question")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--window", 8], "--window is for a text"),
        (["--kl-from", 0], "--kl-from is for a text"),
        (["--logprobs", 0], "--logprobs reports on tokens"),
        (["--chat", "--template", "{prompt}"], "conflict"),
        (["--system", "Be brief."], "without --chat"),
        (["--stop-tokens", "nothing"], "dunnock: In stop_tokens"),
    ],
)
def test_flags_that_do_not_fit(refusal, oracle, tmp_path, flags, message):
    assert message in refusal(*oracle, write_jsonl(tmp_path / "a.jsonl", PAIRS), *flags)


def test_a_prompt_is_cut_only_on_request(results, tiny_folder, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [("a" * 161, "never this"), ("a", "never this")])
    words = tiny_folder, path, "--tokenizer", "bytes", "-n", 1
    assert counts(results(*words, status=1)[0]) == (0, 1, 1)
    assert counts(results(*words, "--overflow", "crop")[0]) == (0, 2, 0)


def test_a_file_with_no_sound_row(refusal, oracle, tmp_path):
    assert "No row of" in refusal(*oracle, write_jsonl(tmp_path / "a.jsonl", [("a", "")]))
