"""Prompts that outgrow the context, or that the vocabulary cannot spell."""

import json
import os

import pexpect

from support.commands import DUNNOCK, dunnock_command
from support.models import save_recital
from support.originals import save_meta


def test_past_the_context_the_window_slides_and_it_is_said(tiny_folder):
    model = tiny_folder, "--tokenizer", "bytes", "--set", "context=64"
    prompts = "\n".join("a" * length for length in (63, 64, 65)).encode()
    status, output, errors = dunnock_command("run", *model, "-n", 500, "--json", stdin=prompts)
    answers = [json.loads(line) for line in output.splitlines()]
    assert status == 0
    assert [(len(each["tokens"]), each["finish_reason"]) for each in answers] == [
        (500, "length")
    ] * 3
    notes = [line for line in errors.splitlines() if line.startswith("Note: ")]
    assert any("64" in note and "32" in note for note in notes)


def test_the_repl_names_characters_outside_the_vocabulary_and_goes_on(tmp_path):
    characters = "acf xyz"
    folder = save_recital(tmp_path / "model", [4, 5, 6], vocabulary=len(characters))
    save_meta(table := folder / "meta.pkl", characters)
    variables = {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = [*DUNNOCK[1:], "run", str(folder), "--tokenizer", str(table), "-n", "3"]
    with pexpect.spawn(DUNNOCK[0], arguments, 60, env=os.environ | variables) as repl:
        for line, reply in [("café 1", "no token for 'é', '1'"), ("caf", "cafxyz")]:
            repl.expect_exact(b"\x1b[?2004h")  # the editor begins to read a line
            repl.send(f"{line}\r".encode())
            repl.expect_exact(reply.encode())
        assert repl.isalive()
