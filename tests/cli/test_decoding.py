"""Beams, ranking, constraints and --explain, through the real command line."""

import json
import os
import pty
import re

import pytest

from support.commands import dunnock_command, started
from support.models import save_chain, save_recital
from support.needs import shared

A, B, C, END = b"abc."


@pytest.fixture
def choice(tmp_path):
    """Runs a model that says a, b or c, with probabilities 66.5%, 24.5% and 9.0%, and stops."""
    steps = {None: {A: 2, B: 1, C: 0}, **{token: {END: 50} for token in (A, B, C)}}
    folder = save_chain(tmp_path / "choice", steps, eos_token_id=END)
    return [folder, "--tokenizer", "bytes", "--quiet"]


def output_of(*arguments, **settings):
    status, output, errors = dunnock_command(*arguments, **settings)
    assert status == 0, errors
    return output


def on_a_terminal(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    ours, theirs = pty.openpty()
    with started(*arguments, stdout=theirs, env=environment | variables) as process:
        assert process.wait(60) == 0
    os.write(theirs, b"\0")
    output = b""
    while not output.endswith(b"\0"):
        output += os.read(ours, 4096)
    for descriptor in (ours, theirs):
        os.close(descriptor)
    return output[:-1].decode().replace("\r\n", "\n")


@pytest.mark.parametrize("checkpoint", ["irex", "irex-prefix"])
def test_the_regex_scripts_own_spellings(checkpoint):
    folder = shared(f"checkpoints/{checkpoint}")
    requests = json.loads((folder / "expected.json").read_text())["requests"]
    run = ["run", "--ckpt", folder / "ckpt/tiny", "--beam", 8, "--bits", 0]
    lines = "\n\n".join(request["text"] for request in requests).encode()
    assert output_of(*run, stdin=lines).splitlines() == [each["best"][0] for each in requests]

    date = requests[3]
    scores, shown = dict(date["beam"]), output_of(*run[:3], "-k", 5, *date["text"].split())
    assert shown.splitlines() == [f"{scores[text]:7.3f}  {text}" for text in date["best"][:5]]
    assert output_of(*run, "--no-examples", date["text"]) == date["beam"][0][0] + "\n"
    assert "-k shows no more" in dunnock_command(*run[:3], "-t", 0, "-k", 3, "a digit")[2]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--beams", 3], "xa\n"),
        (["--show", 3], " -0.408  xa\n -1.408  xb\n -2.408  xc\n"),
        (["--show", 2, "--template", "{prompt}:"], " -0.408  a\n -1.408  b\n"),
        (["-s", 30, "-t", 9, "--show", 1, "--seed", 0, "-k", 3], " -0.408  xa\n"),
        (["-s", 30, "--utility", "exact", "--seed", 0, "--logit-bias", "c=4"], "xc\n"),
        (["--beams", 3, "--rank", "mine.py:last"], "xc\n"),
        (["--beams", 3, "--utility", "mine.py:is_b"], "xb\n"),
        (["-t", 0, "--processors", "mine.py:no_a"], "xb\n"),
        (["--grammar", "g.gbnf"], "xc\n"),
        (["--regex", "-?b", "-t", 0], "xb\n"),
        (["--json-schema", "s.json"], "x7\n"),
    ],
)
def test_what_is_printed(choice, tmp_path, arguments, expected):
    (tmp_path / "g.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= c\r\nc ::= "c"\r\n')
    (tmp_path / "s.json").write_bytes(b'\xef\xbb\xbf{\r\n"const": 7}\r\n')
    (tmp_path / "mine.py").write_text(
        "import sys\n"
        "def last(prompt, completions):\n"
        "    assert 'torch' not in sys.modules\n"
        "    return [(each.score > -9, each.text) for each in completions]\n"
        "def is_b(hypothesis, reference): return hypothesis == 'b'\n"
        "def no_a(ids, logits):\n"
        "    logits[97] = -99\n"
        "    return logits\n"
    )
    assert output_of("run", *choice, "x", *arguments, cwd=tmp_path) == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--grammar", "g.gbnf"], r"dunnock: g.gbnf: .*[lL]ine 2"),
        (["--json-schema", "g.gbnf"], r"dunnock: g.gbnf: .*JSON"),
        (["--grammar", "g.gbnf", "--template", "none"], r"dunnock: [^:]*has no \{prompt\}"),
        (["--grammar", "g.gbnf", "--regex", "a"], "grammar=g.gbnf and regex='a' conflict"),
        (["--beams", 2, "--rank", "mine.py:f"], r"ZeroDivisionError.*\n.*mine.py, line 2\n.*1 / 0"),
    ],
)
def test_errors_name_the_file_at_fault(choice, tmp_path, arguments, cause):
    (tmp_path / "g.gbnf").write_text('root ::= a\na ::= "b" )\n')
    (tmp_path / "mine.py").write_text("def f(prompt, completions):\n    return 1 / 0\n")
    status, output, errors = dunnock_command("run", *choice, "x", *arguments, cwd=tmp_path)
    assert (status, output) == (2, "")
    assert re.search(cause, errors)


@pytest.mark.parametrize("command", ["run", "chat"])
def test_set(choice, command):
    lines = ["/set beams 3", "x", "/set -k 2", "x", "/set show", "/set beams", "/set drugs 1"]
    lines += ["/set logit-bias a=-inf,b=-inf", "x"]
    arguments = [command, *choice, "--repl", "--json"]
    _, output, errors = dunnock_command(*arguments, stdin="\n".join(lines).encode())
    assert [json.loads(line)["text"] for line in output.splitlines()] == ["a", "a", "b", "c"]
    assert "beams=3, show=2" in errors
    assert "KEY=NUMBER" in errors


def test_json_has_steps_and_only_finite_numbers(choice, tmp_path):
    def refuse(constant):
        raise AssertionError(constant)

    output = output_of("run", *choice, "x", "--explain", "--json", "-k", 2, "-t", 1)
    first, last = json.loads(output, parse_constant=refuse)["steps"]
    assert [(each["text"], each["removed_by"]) for each in first["alternatives"][:3]] == [
        ("a", None),
        ("b", None),
        ("c", "top_k"),
    ]
    assert {"name": "top_k", "left": 2} in first["stages"]
    assert last["chosen"]["token"] == END


def test_json_turns_the_log_of_zero_into_null():
    from dunnock import Alternative, TokenLogprob
    from dunnock.cli.answering import _as_data

    data = _as_data(TokenLogprob(1, 0.0, [Alternative(2, float("-inf"))]))
    assert data == {"token": 1, "logprob": 0.0, "alternatives": [{"token": 2, "logprob": None}]}


def test_explain_is_plain_in_a_pipe_and_under_no_color(choice):
    arguments = ["run", *choice, "x", "--explain", "-k", 2, "-t", 1, "--logprobs", 3, "-n", 1]
    arguments += ["--logit-bias", "b=90"]
    output = output_of(*arguments)
    text, _, header, step, *rows = output.splitlines()
    assert (text, header.split()) == ("xb", ["model", "chance", "id", "token"])
    assert re.fullmatch(r"Step 1: .*\b2 after top_k", step)
    assert [" ".join(row.split()) for row in rows] == [
        "66.5% <0.1% 97 'a'",
        "> 24.5% 100.0% 98 'b'",
        "9.0% - 99 'c' removed by top_k",
    ]
    assert on_a_terminal(*arguments, NO_COLOR="1") == output


def test_explain_colours_each_token_by_its_probability(tmp_path):
    lead, trail = "é".encode()
    steps = {None: {A: 9}, A: {lead: 0.1, B: 0}, lead: {trail: 0.1, B: 0}, trail: {C: 0.1, B: 0}}
    folder = save_chain(tmp_path, steps | {C: {END: 9}})
    arguments = [folder, "--tokenizer", "bytes", "x", "--explain", "-t", 0, "--stop", "."]
    green, yellow, cyan, plain = (f"\x1b[{code}m" for code in (32, 33, 36, 0))
    text = on_a_terminal("run", *arguments, "--logprobs", 1).splitlines()[0]
    assert text == f"x{green}a{plain}{yellow}é{plain}{cyan}c{plain}"


def test_explain_lets_no_token_command_the_terminal(tmp_path):
    folder = save_recital(tmp_path, list(b"\x1b[2J\r"))
    output = on_a_terminal("run", folder, "--tokenizer", "bytes", "x", "--explain", "-n", 5)
    without_ours = re.sub(r"\x1b\[\d+m", "", output)
    assert without_ours.startswith("x\\x1b[2J\\x0d\n")
    assert not re.search("[\x1b\r]", without_ours)
