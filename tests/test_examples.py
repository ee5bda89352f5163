"""Every example runs, by the commands that the examples' README shows."""

import ast
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from support.commands import dunnock_command

EXAMPLES = Path(__file__).parent.parent / "examples"
README = (EXAMPLES / "README.md").read_text()


@pytest.fixture
def run(smollm2_folder, capsys):
    """Runs a script, and gives its variables and the lines that it printed."""

    def run(name):
        assert f"`python {name}`" in README
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return variables, capsys.readouterr().out.splitlines()

    return run


def test_each_script_has_a_test():
    tested = {name for name in globals() if name.startswith("test_")}
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= tested


def test_new_architecture(tmp_path):
    cd, train, *commands = map(
        shlex.split, re.search(r"```sh\n(.*?)```", README, re.S)[1].splitlines()
    )
    assert (cd[0], train[0]) == ("cd", "python")
    folder = shutil.copytree(EXAMPLES / cd[1], tmp_path / cd[1])
    assert commands[1] == shlex.split(
        re.search("dunnock run .*", (folder / train[1]).read_text())[0]
    )

    log = subprocess.check_output([sys.executable, *train[1:], "--steps", "10"], cwd=folder)
    first, last = map(float, re.findall(rb"loss (\S+)", log))
    assert last < first

    def output_of(command):
        status, output, errors = dunnock_command(*command[1:], cwd=folder)
        assert (command[0], status) == ("dunnock", 0), output + errors
        assert "Note:" not in errors  # nothing is assumed
        return output

    check, from_code, pack, from_pack = commands
    checks = map(json.loads, output_of([*check, "--json"]).splitlines())
    assert {each["check"] for each in checks if each["passed"]} == {"engine", "causal"}
    short = "-n", 20  # so little training may never write the full stop
    text = output_of([*from_code, *short])
    assert text.startswith("A wren found six seeds by the gate.")
    output_of(pack)
    (folder / "model.py").unlink()
    assert output_of([*from_pack, *short]) == text


def test_json_batch(run):
    variables, lines = run("json_batch.py")
    records = list(map(ast.literal_eval, lines))
    for record in records:
        jsonschema.validate(record, variables["SCHEMA"])
    assert [each["count"] for each in records] == [3, 2, 12]


def test_own_processor(run):
    variables, (text, *refusals) = run("own_processor.py")
    assert len(variables["answer"].tokens) > 5
    assert "e" not in ast.literal_eval(text).lower()
    assert refusals
    for line in refusals:
        assert "e" in re.fullmatch(r"wrote .*, but wanted (.*) \(\d+%\)", line)[1].lower()


def test_own_ranking(run):
    variables, lines = run("own_ranking.py")
    counts = [sum(word in line.lower() for word in variables["WANTED"]) for line in lines]
    assert (len(lines), counts) == (8, sorted(counts, reverse=True))
    assert counts[0] > counts[-1]
