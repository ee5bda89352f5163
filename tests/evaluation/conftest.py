import json

import pytest

from dunnock.cli.main import main
from support import evaluating


@pytest.fixture
def run_eval(capsys):
    """Gives the exit status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        return main(["eval", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def results(run_eval):
    """What a command prints under --json."""

    def run(*arguments, status=0):
        found, output, errors = run_eval(*arguments, "--json")
        assert found == status, errors
        return [json.loads(line) for line in output.split("\n")[:-1]]

    return run


@pytest.fixture
def refusal(run_eval):
    def run(*arguments):
        status, output, errors = run_eval(*arguments)
        assert (status, output) == (2, "")
        return errors.splitlines()[-1]

    return run


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "val.txt").write_bytes(evaluating.prose(90).encode())
    return tmp_path / "val.txt"
