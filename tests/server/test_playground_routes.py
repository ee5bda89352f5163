"""What the server gives the playground: its files, its form, and commands that repeat a request."""

import argparse
import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import httpx
import pytest

import dunnock
from dunnock.cli.main import main
from dunnock.cli.model_flags import add_model_flags
from dunnock.cli.model_words import model_words
from support.browsing import in_shell
from support.serving import HTTP, serving

ROOT = Path(__file__).parents[2]
STATIC = Path(dunnock.__file__).parent / "server/playground/static"
USER = [{"role": "user", "content": "Hi"}]


def test_the_page_and_all_that_it_names_are_served_without_the_key(tiny):
    with serving(tiny, api_key="key") as url, httpx.Client(base_url=url) as client:
        page = client.get("/")
        assert page.headers["content-security-policy"].startswith("default-src 'none'; ")
        assert not re.search(r"unsafe|\*|:", page.headers["content-security-policy"])
        waiting, seen = re.findall(r'"static/([^"]+)"', page.text), {"index.html"}
        while waiting:
            seen.add(name := waiting.pop())
            file = client.get(f"/static/{name}")
            assert file.content == (STATIC / name).read_bytes()
            waiting += set(re.findall(r'from "\./([^"]+)"', file.text)) - seen
        assert seen == {file.name for file in STATIC.iterdir()}
        assert client.get("/static/routes.py").status_code == 404
        assert client.get("/playground/model").status_code == 401
        for route in ("command", "defaults"):
            assert client.post(f"/playground/{route}", json={}).status_code == 401


def test_a_wheel_takes_every_static_file():
    """It takes all of the package's folder that .gitignore does not name."""
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]
    assert build["wheel"]["packages"] == ["src/dunnock"]
    assert "exclude" not in build["wheel"]
    patterns = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    paths = [STATIC, *STATIC.iterdir()]
    assert not [path for path in paths for pattern in patterns if path.match(pattern)]


@pytest.mark.parametrize("route", ["command", "defaults"])
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "nested"),
        (b'{"draft": "model.pt"}', 400, "one of lookup"),
        (b'{"beams": 2, "top_p": 0.5}', 400, "conflict"),
        (b" " * (2**20 + 1), 413, "limit"),
    ],
    ids=["broken", "nested", "file", "conflict", "large"],
)
def test_bad_bodies_are_refused(tiny, route, body, status, cause):
    with serving(tiny, model_words=["tiny"]) as url:
        answer = httpx.post(f"{url}/playground/{route}", content=body)
    assert answer.status_code == status
    assert cause in answer.json()["error"]["message"]


def test_the_chat_formats_note_is_logged_only_when_someone_chats(tiny, caplog):
    with serving(tiny) as url:
        assert "no chat template" in HTTP.get(f"{url}/playground/model").json()["notes"]["chat"]
        assert HTTP.post(f"{url}/playground/defaults", json={"messages": USER}).is_success
        assert "no chat template" not in caplog.text
        HTTP.post(f"{url}/v1/chat/completions", json={"messages": USER, "max_tokens": 1})
    assert "no chat template" in caplog.text


def test_each_example_in_the_form_is_one_that_the_server_takes(tiny):
    with serving(tiny) as url, httpx.Client(base_url=url) as client:
        fields = client.get("/playground/model").json()["options"]
        for field in (each for each in fields if each["kind"] in ("texts", "list", "table")):
            opening, closing = "{}" if field["kind"] == "table" else "[]"
            body = {field["name"]: json.loads(opening + field["example"] + closing)}
            needed = {"dry": 1, "drugs": {"A": 0.1}, "rank": "regex"}
            answer = client.post("/playground/defaults", json=needed | body)
            shown = answer.json()["defaults"][field["name"]]  # it can be typed back in
            assert json.loads(opening + shown + closing) == body[field["name"]]


def asked(tiny, folder, defaults, body):
    """The server's text for a request, and the command for it."""
    body = {"seed": 3, "max_tokens": 30, **({} if "messages" in body else {"prompt": "Hi"}), **body}
    route = "chat/completions" if "messages" in body else "completions"
    words = [str(folder), "--tokenizer", "bytes"]
    with serving(tiny, defaults=defaults, model_words=words) as url:
        (choice, *_) = httpx.post(f"{url}/v1/{route}", json=body).json()["choices"]
        command = httpx.post(f"{url}/playground/command", json=body).json()["command"]
        again = json.loads(in_shell(command))["choices"][0] if command.startswith("curl") else None
    texts = [each and each.get("text", each.get("message")) for each in (choice, again)]
    return command, *texts


@pytest.mark.parametrize(
    ("defaults", "body"),
    [
        ({}, {"prompt": "--top-k", "stop": ["-x", "a b", "\n"], "presence_penalty": -1e-7}),
        ({}, {"prompt": "", "logit_bias": {"65": 3, ",": 2.5, "=": -1}, "logprobs": 3}),
        ({}, {"dynatemp": [0.5, 2], "ban_tokens": [7, "'"], "heal": True, "ignore_eos": False}),
        ({}, {"dry": 5, "dry_breakers": [], "order": ["dry", "top_k", "temperature"]}),
        ({}, {"drugs": {"A": 1, "Q": 0.5}, "drugs_shape": [[0, 0.5], [1, 1]]}),
        ({}, {"template": "Q: {prompt}\n{id:5}", "regex": r"-?\d{5}", "draft": "lookup"}),
        ({"temperature": 2.0, "top_p": 0.7}, {"beams": 2}),
        ({"top_k": 3, "repetition_penalty": 2.0}, {"mirostat": 2}),
        ({"top_k": 3, "heal": True, "draft": "lookup", "draft_tokens": 2}, {"heal": False}),
    ],
)
def test_the_commands_flags_give_the_servers_text(tiny, tiny_folder, capfd, defaults, body):
    command, text, _ = asked(tiny, tiny_folder, defaults, body)
    # A real shell takes the words apart.
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {command}"]).decode().split("\0")
    assert words[0] == "dunnock"
    capfd.readouterr()
    assert main([*words[1:-1], "--json", "--quiet"]) == 0
    assert json.loads(capfd.readouterr().out)["text"] == text


@pytest.mark.parametrize(
    ("defaults", "body"),
    [
        ({}, {"prompt": "a\0'\x1b[2J\x9b"}),
        ({}, {"prompt": "--"}),
        ({}, {"ban_tokens": ["7"]}),
        ({}, {"stop_tokens": []}),
        ({}, {"messages": USER, "samples": 2}),
        ({}, {"messages": [USER[0] | {"name": "wren"}]}),
        ({"stop_tokens": (5,)}, {"messages": USER}),
        ({"processors": (lambda ids, logits: -logits,)}, {}),
    ],
)
def test_what_no_flag_can_say_is_asked_of_the_server(tiny, tiny_folder, defaults, body):
    command, text, again = asked(tiny, tiny_folder, defaults, body)
    assert command.isprintable()
    assert again == text


@pytest.mark.parametrize(
    "line",
    [
        "run/ckpt.pt --code m.py:GPT --trust-remote-code --set a=1 --set b=-2 --bits 0",
        "--ckpt=-odd.pt --tokenizer 'a b.json' --settings s.json --device cuda --dtype float16",
        "--source sft --model-tag d20 --step 0 --backend numpy",
    ],
)
def test_the_words_for_a_model_are_those_that_loaded_it(line):
    add_model_flags(parser := argparse.ArgumentParser())
    arguments = parser.parse_args([*shlex.split(line), "--threads", "2"])
    arguments.api_key = "s3cret"
    assert model_words(arguments) == shlex.split(line)


def test_a_model_that_was_found_unasked_is_named(tiny_folder, monkeypatch):
    monkeypatch.setenv("CHECKPOINT_DIR", str(tiny_folder))
    add_model_flags(parser := argparse.ArgumentParser())
    assert model_words(parser.parse_args([])) == [str(tiny_folder)]


@pytest.mark.usefixtures("smollm2_folder")
def test_the_manuals_command():
    (line,) = re.findall(r"^dunnock run .*", (ROOT / "docs/playground.md").read_text(), re.M)
    assert len(in_shell(f"{line} -n 3")) > len("The dunnock is\n")
