"""Whatever stops a job, the same command finishes it. No other file is ever overwritten."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys

import pytest

import dunnock
from dunnock import _native
from dunnock.engine import Scheduler
from dunnock.errors import MemoryShortageError
from dunnock.tools.batch.identity import device_of
from support import models, own_model
from support.batching import answers, batch, contents, json_rows, prompts_file, wait_until
from support.commands import dunnock_command, started

ROWS, HELD_AT = 200, 180

# Job n is killed just before its nth change to the names in a folder, or wait for the disk.
DYING = """
import itertools, os, signal, sys
from dunnock.cli.main import main

def fatal(function):
    def call(path, *others, **named):
        global left
        if (isinstance(path, int) or "out-" in str(path)) and not (left := left - 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(path, *others, **named)
    return call

main([*sys.argv[1:], "whole.csv"])
for left in itertools.count(1):
    if not os.fork():
        for name in ("mkdir", "fsync", "replace", "link", "unlink"):
            setattr(os, name, fatal(getattr(os, name)))
        os._exit(main([*sys.argv[1:], f"out-{left}.csv"]))
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        print(left - 1)
        sys.exit(status)
"""


@pytest.fixture
def words(here, model):
    """A command that waits partway while the file `hold` exists."""
    prompts_file(here / "in.txt", ROWS, HELD_AT)
    return [*model, "in.txt", "-o", "out.jsonl", "-n", 3, "--processors", "own.py:held"]


@pytest.fixture
def hold(here):
    processes = []

    def start_and_hold(words):
        (here / "hold").touch()
        processes.append(started("batch", *words))
        wait_until((here / "held").exists, processes[-1])
        return processes[-1]

    yield start_and_hold
    for process in processes:
        process.kill()
        process.communicate()


def stop(here, process, how=signal.SIGKILL):
    process.send_signal(how)
    if how == signal.SIGKILL:
        process.wait()
    (here / "hold").unlink()
    return process.wait()


def expected(here, tiny, seed=None):
    if seed is None:
        seed = json.loads((here / "out.jsonl.job" / "job.json").read_text())["seed"]
    prompts = (here / "in.txt").read_text().splitlines()
    return [each.text for each in tiny.batch(prompts, max_tokens=3, seed=seed)]


def test_a_killed_job_goes_on_with_its_drawn_seed_whatever_was_torn(
    here, words, hold, tiny, capsys
):
    stop(here, hold(words))
    assert not (here / "out.jsonl").exists()
    folder = here / "out.jsonl.job"
    saved, wanted = shutil.copytree(folder, here / "saved"), expected(here, tiny)
    whole = (folder / "answers.jsonl").read_bytes()
    count, last = whole.count(b"\n"), whole.splitlines(keepends=True)[-1]
    assert 100 < count <= HELD_AT
    for journal, kept in [
        (whole, count),
        (whole[:-1], count - 1),
        (whole[:-9], count - 1),
        (whole + b"\0" * 4096, count),
        (whole + last, count),
        (whole + b'{"answer": "\xc3', count),
    ]:
        shutil.copytree(saved, folder, dirs_exist_ok=True)
        (folder / "answers.jsonl").write_bytes(journal)
        assert batch(*words) == 0
        assert f"resuming after {kept} of them" in capsys.readouterr().err
        assert answers(here / "out.jsonl") == wanted
        (here / "out.jsonl").unlink()


def test_a_kill_between_any_two_steps_loses_nothing(here, model):
    prompts_file(here / "in.txt", 5)
    words = [*map(str, model), "in.txt", "-n", "3", "--seed", "1", "-o"]
    kills = int(subprocess.check_output([sys.executable, "-c", DYING, "batch", *words]))
    assert kills > 10
    for output in (here / f"out-{moment + 1}.csv" for moment in range(kills)):
        assert batch(*words, output) == 0
        assert output.read_bytes() == (here / "whole.csv").read_bytes()
        assert {*os.listdir(f"{output}.job")} <= {"job.json", "lock"}


def test_a_second_copy_is_refused_and_the_first_finishes(here, words, hold, tiny, capsys):
    first = hold(words)
    assert batch(*words) == 2
    assert "Another `dunnock batch` is writing" in capsys.readouterr().err
    (here / "hold").unlink()
    assert first.wait() == 0
    assert answers(here / "out.jsonl") == expected(here, tiny)


def test_an_interrupted_job_is_kept_from_another_and_then_goes_on(here, words, hold, tiny, capsys):
    assert stop(here, hold(words), signal.SIGINT) == 130
    journal = (here / "out.jsonl.job" / "answers.jsonl").read_bytes()
    assert batch(*words, "-t", 0.5) == 2
    assert "answers so far of a different job" in capsys.readouterr().err
    assert (here / "out.jsonl.job" / "answers.jsonl").read_bytes() == journal
    assert batch(*words) == 0
    assert answers(here / "out.jsonl") == expected(here, tiny)


def test_going_on_with_another_instruction_set_is_said(here, words, hold, capsys, monkeypatch):
    if len(_native.instruction_sets()) == 1:
        pytest.skip("needs two instruction sets")
    stop(here, hold(words))
    monkeypatch.setenv("DUNNOCK_ISA", "generic")
    assert batch(*words) == 0
    assert "goes on with Dunnock" in capsys.readouterr().err
    assert len(answers(here / "out.jsonl")) == ROWS


def test_a_file_that_appears_meanwhile_is_not_replaced(here, words, hold):
    first = hold(words)
    (here / "out.jsonl").write_text("mine")
    (here / "hold").unlink()
    assert first.wait() == 2
    assert (here / "out.jsonl").read_text() == "mine"


def test_an_input_that_changes_meanwhile_spoils_no_answer(here, model, hold, tiny):
    prompts_file(here / "in.txt", 300, held_at=0)
    original = (here / "in.txt").read_bytes()
    words = [*model, "in.txt", "-o", "out.jsonl", "-n", 3, "--processors", "own.py:held"]
    first = hold(words)
    (here / "in.txt").write_bytes(original.replace(b"row", b"cow"))
    (here / "hold").unlink()
    assert (first.wait(), b"changed while" in first.stderr.read()) == (2, True)
    (here / "in.txt").write_bytes(original)
    assert batch(*words) == 0
    assert answers(here / "out.jsonl") == expected(here, tiny)


@pytest.mark.parametrize(
    ("output", "limits"),  # which stop the record, the answers, and the output
    [("out.jsonl", [(100, 0), (5000, 50), (50_000, 300)]), ("out.parquet", [(50_000, 300)])],
)
def test_a_full_disk_loses_nothing(here, model, output, limits):
    lines = (json.dumps({"prompt": f"row {n}", "pad": os.urandom(200).hex()}) for n in range(300))
    (here / "in.jsonl").write_text("\n".join(lines))
    words = *model, "in.jsonl", "-n", 3, "--seed", 1, "-o"
    for limit, kept in limits:

        def limited(limit=limit):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        status, _, errors = dunnock_command(
            "batch", *words, output, preexec_fn=limited, env=environment
        )
        assert (status, "Cannot write" in errors, "Traceback" in errors) == (2, True, False), errors
        assert not (here / output).exists()
        assert not kept or (here / f"{output}.job/answers.jsonl").read_bytes().count(b"\n") >= kept
    assert batch(*words, output) == batch(*words, f"whole-{output}") == 0
    assert (here / output).read_bytes() == (here / f"whole-{output}").read_bytes()


@pytest.mark.parametrize("error", [MemoryError, MemoryShortageError("Too little memory.")])
def test_running_out_of_memory_is_no_fault_of_a_row(here, words, tiny, monkeypatch, capsys, error):
    def exhausted(*_):
        raise error

    def failing_later(self, *arguments):
        if len(self._running) > 1 and (here / "out.jsonl.job/answers.jsonl").stat().st_size:
            self._run = exhausted
        return gather(self, *arguments)

    gather = Scheduler._gather
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "_gather", failing_later)
        assert batch(*words) == 2
    assert " memory" in capsys.readouterr().err.splitlines()[-1]
    assert batch(*words) == 0
    assert answers(here / "out.jsonl") == expected(here, tiny)


def test_the_record_does_not_depend_on_how_a_model_describes_itself(here, words, monkeypatch):
    def recorded(output):
        assert batch(*words, "-o", output, "--seed", 1) == 0
        return (here / f"{output}.job/job.json").read_text()

    prompts_file(here / "in.txt", 1)
    before = recorded("one.csv")
    monkeypatch.setattr(
        dunnock.Model, "_how", property(lambda _: "", lambda *_: None), raising=False
    )
    assert recorded("other.csv") == before


@pytest.mark.parametrize("backend", ["torch", "module"])
def test_a_jobs_record_knows_pytorchs_device(here, backend):
    own_model.save_project(here / "net")
    model = dunnock.load("net", "bytes", code="net/model.py", backend=backend, dtype="bfloat16")
    assert str(device_of(model)) == "cpu in bfloat16"


def test_a_finished_job_says_so_and_changes_nothing(here, words, tiny_copy, capsys):
    assert batch(*words) == 0
    shutil.copy("in.txt", "copy.txt")
    before = contents(here)
    moved = [tiny_copy, *words[1:5], "copy.txt", *words[6:]]
    for same in (words, moved, [*words, "--threads", 2, "--draft", "lookup", "-t", 0.8]):
        assert batch(*same) == 0
        assert "finished already" in capsys.readouterr().err
    assert contents(here) == before


def nudge(tensors):
    tensors["model.embed_tokens.weight"][200, 0] += 1e-3  # of a token that the probe does not use


CHANGES = {
    "input": lambda here: (here / "in.txt").write_text("other\n"),
    "weights": lambda here: models.edit_tensors(here.parent / "model", nudge),
    "model (settings|code)": lambda here: models.edit_json(
        here.parent / "model/config.json", rms_norm_eps=0.01
    ),
    "options": lambda here: (here / "own.py").write_text("def held(ids, x): return -x"),
    "has been changed since": lambda here: (here / "out.jsonl").write_text("edited"),
    "is not the output of a job": lambda here: shutil.rmtree(here / "out.jsonl.job"),
    "is damaged": lambda here: (here / "out.jsonl.job/job.json").write_text("[]"),
    "of version 2": lambda here: models.edit_json(here / "out.jsonl.job/job.json", version=2),
}
FLAGS = {
    "-n 4": "options",
    "--stop x": "options",
    "--seed 1": "seed",
    "-p {prompt}?": "prompt or template",
    "--template {prompt}?": "prompt or template",
    "--chat": "prompt or template",
    "--bits 8": "model settings",
    "--set context=100": "model settings",
}


@pytest.mark.parametrize("change", [*CHANGES, *FLAGS])
def test_another_jobs_output_is_never_overwritten(here, words, tiny_copy, capsys, change):
    prompts_file(here / "in.txt", 3)
    words[0] = tiny_copy
    assert batch(*words) == 0
    CHANGES.get(change, bool)(here)
    before = contents(here)
    capsys.readouterr()
    assert batch(*words, *(change.split() if change in FLAGS else ())) == 2
    assert re.search(FLAGS.get(change, change), capsys.readouterr().err.splitlines()[-1])
    assert contents(here) == before


def test_a_change_in_any_file_of_the_models_code_is_another_job(here, capsys):
    own_model.save_project(here / "net")
    prompts_file(here / "in.txt", 3)
    words = "net/net.pt", "--code", "net/model.py", "--tokenizer", "bytes", "in.txt", "-n", 3
    assert batch(*words, "-o", "out.csv") == 0
    (here / "net/layers.py").write_text(own_model.LAYERS + "# a comment\n")
    assert batch(*words, "-o", "out.csv") == 0
    (here / "net/layers.py").write_text(own_model.LAYERS.replace("relu", "tanh"))
    assert batch(*words, "-o", "out.csv") == 2
    assert "differs in its model code" in capsys.readouterr().err


def test_deleting_the_output_frees_its_name(here, words, tiny):
    assert batch(*words) == 0
    (here / "out.jsonl").unlink()
    assert batch(*words, "--seed", 9) == 0
    assert answers(here / "out.jsonl") == expected(here, tiny, 9)


def test_nothing_else_is_taken_for_the_jobs_folder(here, words, capsys):
    (here / "out.jsonl.job").mkdir()
    (here / "out.jsonl.job/notes.txt").write_text("mine")
    assert batch(*words) == 2
    assert "holds something else" in capsys.readouterr().err


def test_a_link_to_the_input_is_the_input(here, words, capsys):
    (here / "out.jsonl").symlink_to("in.txt")
    assert batch(*words) == 2
    assert "is the input" in capsys.readouterr().err


def test_a_file_system_with_no_links_works(here, words, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    assert batch(*words) == 0
    assert len(json_rows(here / "out.jsonl")) == ROWS
