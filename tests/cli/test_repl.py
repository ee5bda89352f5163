"""The interactive loop, through a real terminal."""

import json
import os
import re

import pexpect
import pytest

from support.commands import DUNNOCK
from support.models import save_recital
from support.originals import save_nanogpt


class Terminal:
    def __init__(self, state, *arguments):
        variables = {"XDG_STATE_HOME": str(state), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.process = pexpect.spawn(
            DUNNOCK[0],
            [*DUNNOCK[1:], *map(str, arguments)],
            env=os.environ | variables,
            encoding="utf-8",
            timeout=60,
            dimensions=(24, 400),
        )
        self.opening = self.until_ready()

    def until_ready(self):
        """The editor switches bracketed paste on each time it begins to read a line."""
        self.process.expect_exact("\x1b[?2004h")
        return re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", self.process.before)

    def enter(self, keys):
        self.process.send(keys + "\r")
        return self.until_ready()

    def leave(self, keys):
        self.process.send(keys)
        self.process.expect(pexpect.EOF)
        return self.process.wait()


@pytest.fixture
def terminal(tmp_path):
    opened = []
    yield lambda *arguments: opened.append(Terminal(tmp_path / "state", *arguments)) or opened[-1]
    for each in opened:
        each.process.close(force=True)


@pytest.fixture
def abc(tmp_path):
    return [save_recital(tmp_path / "abc", list(b"abc."), eos_token_id=46), "--tokenizer", "bytes"]


def completion(output):
    return json.loads(re.search(r"\{.*\}", output)[0])


def test_prompts_options_and_errors(terminal, abc):
    repl = terminal("run", *abc)
    assert "Hi abc\r\n" in repl.enter("Hi ")
    assert "max_tokens=2" in repl.enter("/set max-tokens 2")
    assert "Hi ab\r\n" in repl.enter("")
    assert "temperature must be" in repl.enter("/set temperature=-1")
    assert "Did you mean top_k" in repl.enter("/set topk 3")
    assert "has no {prompt}" in repl.enter("/set template nothing")
    assert "no command '/x'" in repl.enter("/x")
    repl.enter("/set max_tokens")
    repl.enter('/set stop ["c", "x"]')
    assert "/xab\r\n" in repl.enter("//x")
    assert "/reload" in repl.enter("/help")
    assert repl.leave("quit\r") == 0


def test_the_seed_advances_and_history_outlasts_the_run(terminal, abc):
    repl = terminal("run", *abc, "first", "--repl", "--json", "--seed", 7)
    answers = [completion(each) for each in (repl.opening, repl.enter("x"), repl.enter(""))]
    assert [(a["seed"], bytes(a["prompt_tokens"])) for a in answers] == [
        (7, b"first"),
        (8, b"x"),
        (9, b"x"),
    ]
    assert repl.leave("\x04") == 0
    assert completion(terminal("run", *abc, "--json").enter("\x1b[A"))["prompt_tokens"] == [
        ord("x")
    ]


def test_ctrl_c_stops_the_text_and_not_the_loop(terminal, abc):
    repl = terminal("run", *abc, "--ignore-eos", "-n", 10**12)
    repl.process.send("go\r")
    repl.process.expect_exact("abc.abc.")
    repl.process.sendintr()
    assert "Stopped" in repl.until_ready()
    repl.process.send("half a line\x03")
    repl.until_ready()
    repl.enter("/set ignore_eos false")
    assert "\nyabc\r\n" in repl.enter("y")
    assert repl.leave("exit\r") == 0


def test_reload_takes_the_newest_checkpoint_and_survives_a_cut_one(terminal, tmp_path):
    save_nanogpt(tmp_path / "out/step_1.pt", iter_num=1)
    repl = terminal("run", tmp_path / "out", "--tokenizer", "bytes", "-n", 3)
    newest = save_nanogpt(tmp_path / "out/step_2.pt", iter_num=2)
    assert "step 1;" in repl.opening
    assert "step 2;" in repl.enter("/reload")
    (tmp_path / "out/step_3.pt").write_bytes(newest.read_bytes()[:999])
    newest.write_bytes(b"")
    assert "still writing" in repl.enter("/reload")
    assert "Decode: 3 tokens" in repl.enter("Hi")


def test_chat_keeps_and_forgets_the_conversation(terminal, abc):
    chat = terminal("chat", *abc, "--system", "S", "--json")
    prompts = [bytes(completion(chat.enter(line))["prompt_tokens"]) for line in ("a", "b")]
    assert prompts[1] == b"System: S\nUser: a\nAssistant: abc\nUser: b\nAssistant:"
    assert "one reply a turn" in chat.enter("/set samples 2")
    chat.enter("/reset")
    assert bytes(completion(chat.enter("a"))["prompt_tokens"]) == prompts[0]
