import json
import os
import pty
import signal

import pytest

import dunnock
from support.commands import dunnock_command, started
from support.models import save_recital
from support.needs import SMOLLM2


@pytest.fixture
def abc(tmp_path):
    """The arguments that run a model which answers "abc" and stops."""
    folder = save_recital(tmp_path / "abc", list(b"abc."), eos_token_id=ord("."))
    return ["run", folder, "--tokenizer", "bytes"]


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        (["-p", "Hi "], "Hi abc\n"),
        (["Oh", "-n", 2, "hi"], "Oh hiab\n"),
        (["-p", "Hi", "--no-echo", "--stop", "x", "--stop", "c"], "ab\n"),
        (["-p", "Hi", "--template", "Q: {prompt} A:"], "abc\n"),
        (["-p", "Hi", "--template", "Q: {prompt} A:", "--echo"], "Hiabc\n"),
        (["-p", "Hi", "--raw", "--no-stream", "--stop-tokens", 98], "Hia\n"),
        (["-p", "Hi", "--num-samples", 2], "Hiabc\n---\nHiabc\n"),
        (["-p", "é", "--ignore-eos", "--max-tokens", 5, "--bits", 8], "éabc.a\n"),
        (["-p", "Hi", "-n", 0], "Hi\n"),
    ],
)
def test_text_goes_to_standard_output(abc, arguments, output):
    assert dunnock_command(*abc, "--quiet", *arguments) == (0, output, "")


def test_facts_go_to_standard_error(abc):
    status, _, facts = dunnock_command(
        *abc, "Hi", "--seed", 7, "--min-p", 0.1, "--set", "context=4"
    )
    assert status == 0
    for fact in (
        "model.safetensors",
        "parameters",
        "seed=7",
        "min_p=0.1",
        "slides",
        "Prefill: 2 tokens",
        "Decode: 3",
    ):
        assert fact in facts


def test_json_equals_the_python_interface(tiny_folder, tiny):
    flags = [
        "-t",
        1.2,
        "-k",
        9,
        "--top-p",
        0.9,
        "-r",
        1.1,
        "-s",
        2,
        "--seed",
        3,
        "-n",
        8,
        "--logprobs",
        2,
    ]
    _, output, _ = dunnock_command(
        "run", tiny_folder, "Hi", "--tokenizer", "bytes", "--json", *flags
    )
    options = {
        "temperature": 1.2,
        "top_k": 9,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "samples": 2,
    }
    expected = tiny.candidates("Hi", seed=3, max_tokens=8, logprobs=2, **options)
    for line, completion in zip(output.splitlines(), expected, strict=True):
        data = json.loads(line)
        assert (data["text"], data["tokens"], data["seed"]) == (
            completion.text,
            completion.tokens,
            3,
        )
        assert (
            data["logprobs"][0]["alternatives"][1]
            == completion.logprobs[0].alternatives[1]._asdict()
        )


def test_a_pipe_gets_one_answer_per_line_as_a_batch_would(tiny_folder, tiny):
    arguments = ["run", tiny_folder, "--tokenizer", "bytes", "--json", "--seed", 5, "-n", 6]
    expected = [each.tokens for each in tiny.batch(["één", " two"], seed=5, max_tokens=6)]
    for lines in ("één\n\n two\n", "\ufefféén\r\n  \r\n two"):
        _, output, _ = dunnock_command(
            *arguments, stdin=lines.encode(), env=os.environ | {"LC_ALL": "C"}
        )
        assert [json.loads(line)["tokens"] for line in output.splitlines()] == expected


def test_a_bad_line_is_named_and_the_rest_are_answered(abc):
    status, output, errors = dunnock_command(*abc, "--quiet", stdin=b"x\n\n\xff\ny\n")
    assert (status, output) == (2, "xabc\nyabc\n")
    assert "Line 3" in errors


def test_each_answer_is_flushed_before_the_next_line_is_read(abc):
    with started(*abc) as process:
        for prompt in (b"x", b"y"):
            process.stdin.write(prompt + b"\n")
            process.stdin.flush()
            assert process.stdout.readline() == prompt + b"abc\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-p", "x", "-t", -1], "temperature must be"),
        (["-p", "x", "-k", "many"], "--top-k"),
        (["-p", "x", "--rays", 4], "--rays"),
        (["-p", "x", "y"], "two prompts"),
        (["x", "--raw", "--template", "{prompt}!"], "conflict"),
        (["x", "--logprobs", 1], "--json"),
        (["x", "--set", "context"], "KEY=VALUE"),
        (["x", "--settings", "absent.json"], "absent.json is missing"),
        (["x", "--bits", 5], "bits must be"),
        (["--template", "none"], "has no {prompt}"),
    ],
)
def test_a_users_error_is_one_message_and_status_2(abc, arguments, cause):
    status, output, errors = dunnock_command(*abc, "--quiet", *arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors


def test_debug_adds_the_traceback():
    status, _, errors = dunnock_command("run", "absent.bin", "x", "--debug")
    assert status == 2
    assert "Traceback" in errors


@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("close", 0)])
def test_ctrl_c_and_a_closed_pipe_end_quietly(abc, how, status):
    with started(*abc, "x", "--ignore-eos", "-n", 10**12, "--quiet") as process:
        assert process.stdout.read(5) == b"xabc."
        if how == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        assert (process.wait(60), process.stderr.read()) == (status, b"")


def test_a_terminal_never_gets_control_characters(tmp_path):
    folder = save_recital(tmp_path, list(b"\x1b[2J"))
    arguments = ["run", folder, "--tokenizer", "bytes", "-p", "\a", "-n", 4]
    ours, theirs = pty.openpty()
    with started(*arguments, stdout=theirs) as process:
        assert process.wait(60) == 0
    assert os.read(ours, 100) == b"\\x07\\x1b[2J\r\n"
    assert dunnock_command(*arguments)[1] == "\a\x1b[2J\n"


@pytest.mark.usefixtures("smollm2_folder")
def test_the_readmes_main_job():
    arguments = ["-p", "Once upon a time", "--bits", 8, "-n", 20, "--seed", 0]
    status, output, facts = dunnock_command("run", SMOLLM2, *arguments)
    expected = dunnock.load(SMOLLM2, bits=8).generate("Once upon a time", max_tokens=20, seed=0)
    assert (status, output) == (0, f"Once upon a time{expected.text}\n")
    assert "8 bits" in facts


def test_bench(tiny_folder):
    arguments = ["bench", tiny_folder, "--tokenizer", "bytes", "--repeats", 1, "--sequences", 3]
    rows = [json.loads(line) for line in dunnock_command(*arguments, "--json")[1].splitlines()]
    assert [row["work"] for row in rows] == [
        "prefill of 160 tokens",
        "decode of 128 tokens",
        "3 sequences at once",
    ]
    assert all(row["tokens_per_second"] > 0 for row in rows)
    assert "decode of 9 tokens" in dunnock_command(*arguments, "-n", 9)[1]
    assert "context is 160" in dunnock_command(*arguments, "--prompt-tokens", 161)[2]
