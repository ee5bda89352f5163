"""Files that are named by flags, as editors on other systems save them."""

import json

import pytest

from dunnock.cli.main import main

FILES = {
    "--settings": '{\n  "context": 8\n}\n',
    "--grammar": '# a greeting\nroot ::= word " " word\nword ::= "é" | [a-c]+\n',
    "--json-schema": '{\n  "enum": ["é", "wren"]\n}\n',
}


@pytest.fixture
def run(tiny_folder, tmp_path, capsys):
    def run(flag, name, content):
        (path := tmp_path / name).write_bytes(content)
        words = "run", tiny_folder, "-p", "Hi", "--tokenizer", "bytes", "--seed", 1, "-n", 20
        status = main([*map(str, words), "--json", "--quiet", *([flag, str(path)] if flag else [])])
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output)["tokens"]

    return run


@pytest.mark.parametrize("flag", FILES)
def test_a_mark_crlf_and_an_odd_path_change_nothing(run, flag):
    text = FILES[flag]
    clean = run(flag, "clean", text.encode())
    assert isinstance(clean, list)
    assert clean != run(None, "unused", b"")
    assert run(flag, "mes données", text.strip().replace("\n", "\r\n").encode("utf-8-sig")) == clean
    assert "Save it as UTF-8" in run(flag, "wide", text.encode("utf-16"))


def test_a_setting_that_is_there_twice_is_refused(run):
    assert "'context' twice" in run("--settings", "twice", b'{"context": 8, "context": 9}')


@pytest.mark.parametrize("flag", [*FILES, "--tokenizer"])
def test_a_huge_file_is_refused_unread(tiny_folder, tmp_path, capsys, flag):
    with (path := tmp_path / "huge.json").open("wb") as file:
        file.truncate(257 << 20)  # which takes no room on the disk
    assert main(["run", str(tiny_folder), "-p", "Hi", flag, str(path)]) == 2
    assert "over 256 MB" in capsys.readouterr().err
