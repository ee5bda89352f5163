"""What happens before any model is loaded."""

import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import dunnock
from dunnock.cli.main import main

HEAVY = {"torch", "transformers", "tokenizers", "huggingface_hub", "rich", "jinja2", "fastapi"}

INTERRUPTED_AT_AN_IMPORT = """
import runpy, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.{handler})
sys.addaudithook(interrupt)
runpy.run_module("dunnock", run_name="__main__")
"""


def interrupted_help(module, handler):
    program = INTERRUPTED_AT_AN_IMPORT.format(module=module, handler=handler)
    command = [sys.executable, "-c", program, "run", "--help"]
    done = subprocess.run(command, capture_output=True, check=False)
    return done.returncode, bool(done.stdout), done.stderr


@pytest.mark.parametrize("module", ["argparse", "numpy", "dunnock._native"])
def test_ctrl_c_during_the_first_imports_ends_quietly(module):
    assert interrupted_help(module, "default_int_handler") == (-signal.SIGINT, False, b"")


def test_a_background_job_goes_on_ignoring_ctrl_c():
    assert interrupted_help("numpy", "SIG_IGN") == (0, True, b"")


def test_the_installed_command_starts_the_same_way():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["scripts"] == {"dunnock": "dunnock.__main__:main"}


def test_flags_before_the_command_are_refused(capsys):
    assert main(["--quiet", "run", "model.pt"]) == 2
    assert "command must come first" in capsys.readouterr().err


@pytest.mark.parametrize(("words", "unwanted"), [([], HEAVY | {"numpy"}), (["run"], HEAVY)])
def test_help_imports_nothing_heavy(words, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "dunnock", *words, "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "argparse" in imported
    assert not imported & unwanted


def test_every_public_name_is_there():
    assert [getattr(dunnock, name).__name__ for name in dunnock.__all__] == dunnock.__all__
    assert set(dunnock.__all__) <= set(dir(dunnock))
    assert not hasattr(dunnock, "lode")
