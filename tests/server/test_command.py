"""`dunnock serve`, as a process, and the commands of its page in the manual."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from dunnock.cli.main import main
from dunnock.server import PLACES, limits
from support.commands import started
from support.drafting import found_in, save_blurred, train_head
from support.serving import HTTP, LEGACY_ROUTE, client_of, metric, refusal, serving, wait_until

pytestmark = LEGACY_ROUTE
PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
GATE = """
import os, time

def wait(ids, logits):
    while len(ids) > 3 and not os.path.exists("open"):
        time.sleep(0.01)
    return logits
"""


@contextlib.contextmanager
def running(*arguments, **settings):
    with started("serve", *arguments, "--port", 0, "--threads", 1, **settings) as process:
        try:
            line = process.stdout.readline().decode()
            found = re.fullmatch(r"Serving .* at (http://127\.0\.0\.1:[1-9]\d*)\n", line)
            assert found, process.stderr.read()
            yield process, found[1]
        finally:
            process.kill()


@contextlib.contextmanager
def held_midway(tiny_folder, folder):
    """A server, and a stream of 50 tokens that waits for a file called `open`."""
    (folder / "gate.py").write_text(GATE)
    flags = "--tokenizer", "bytes", "--processors", "gate.py:wait", "--quiet"
    fields = {"prompt": "a", "regex": "x{50}", "stream": True}
    with (
        running(tiny_folder, *flags, cwd=folder) as (process, url),
        HTTP.stream("POST", f"{url}/v1/completions", json=fields) as response,
    ):
        wait_until(lambda: metric(url, "dunnock_running_prompts") == 1)
        yield process, url, response


def is_closed(url):
    try:
        HTTP.get(f"{url}/health")
    except httpx.TransportError:
        return True
    return False


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_finishes_what_is_running(tiny_folder, tmp_path, number, status):
    with held_midway(tiny_folder, tmp_path) as (process, url, response):
        process.send_signal(number)
        wait_until(lambda: is_closed(url))
        (tmp_path / "open").touch()
        body = response.read().decode()
        assert "".join(re.findall(r'"text":"(x*)"', body)) == "x" * 50
        assert body.endswith("data: [DONE]\n\n")
        assert (process.wait(60), process.stderr.read()) == (status, b"")


def test_a_second_ctrl_c_leaves_at_once(tiny_folder, tmp_path):
    with held_midway(tiny_folder, tmp_path) as (process, url, _):
        process.send_signal(signal.SIGINT)
        wait_until(lambda: is_closed(url))
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (-signal.SIGINT, b"")


def test_flags_and_the_key_from_the_environment(tiny, tiny_folder):
    flags = "--tokenizer", "bytes", "-n", 200, "-k", 2, "--seed", 4, "--allow-host", "m.example"
    with running(tiny_folder, *flags, env=os.environ | {"DUNNOCK_API_KEY": "k"}) as (process, url):
        refusal(HTTP.get(f"{url}/v1/models"), 401)
        assert HTTP.get(f"{url}/health", headers={"Host": "m.example"}).is_success
        client = client_of(url, "k")
        for _ in range(2):
            (choice,) = client.completions.create(model=tiny_folder.name, prompt="a").choices
            assert choice.text == tiny.generate("a", max_tokens=200, top_k=2, seed=4).text
        process.terminate()
        assert process.stderr.read().decode().count("the window now slides") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", "70000"], "--port must be"),
        (["--api-key", ""], "empty"),
        (["--host", ""], "--host must be"),
        (["--allow-host", "http://a"], "bare name"),
        (["--max-requests", "0"], "--max-requests must be"),
        (["--explain"], "each request"),
        (["--regex", "("], "regex"),
        (["-n", "20000"], "16,384"),
        (["--draft", "head"], "holds none"),
    ],
)
def test_bad_flags(tiny_folder, capsys, flags, cause):
    assert main(["serve", str(tiny_folder), "--tokenizer", "bytes", "--port", "0", *flags]) == 2
    assert cause in capsys.readouterr().err


def test_a_draft_head_is_the_operators_alone_and_must_fit(tiny, tiny_folder, tmp_path, capsys):
    train_head(found_in(tiny_folder), head := tmp_path / "secret.head", 10)
    other = save_blurred(tiny_folder, tmp_path / "other", 0.1)
    flags = "--tokenizer", "bytes", "--port", "0", "--draft", str(head)
    assert main(["serve", str(other), *flags]) == 2
    said = capsys.readouterr()
    assert ("has other weights" in said.err, said.out) == (True, "")
    fields = {"prompt": "a", "max_tokens": 20, "seed": 1}
    with serving(tiny, defaults={"draft": str(head), "draft_tokens": 2}) as url:
        (choice,) = HTTP.post(f"{url}/v1/completions", json=fields).json()["choices"]
        refusal(HTTP.post(f"{url}/v1/completions", json=fields | {"draft": str(head)}))
        shown = HTTP.post(f"{url}/playground/defaults", json={}).json()["defaults"]
    assert (choice["text"], shown["draft"]) == (tiny.generate(**fields).text, "the server's")
    assert choice["timing"]["drafted"] > 0


def test_a_port_in_use(tiny_folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", str(tiny_folder), "--port", str(port)]) == 2
    assert f"Port {port} of 127.0.0.1 is in use" in capsys.readouterr().err


def test_without_the_extra():
    program = "import sys; sys.modules['fastapi'] = None; from dunnock.cli.main import main; "
    done = subprocess.run([sys.executable, "-c", program + "main(['serve'])"], capture_output=True)
    assert 'pip install "dunnock[serve]"' in done.stderr.decode()


@pytest.mark.usefixtures("smollm2_folder")
def test_the_manuals_examples(capsys):
    command = re.search(r"^dunnock serve (.*)", PAGE, re.MULTILINE)[1]
    with running(*shlex.split(command)) as (_, url):
        page = PAGE.replace("http://127.0.0.1:8000", url)
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
        address, body = re.search(r"^curl (\S+) -d '(.*)'", page, re.MULTILINE).groups()
        assert HTTP.post(address, content=body).json()["choices"][0]["text"]
    assert capsys.readouterr().out.strip()


def test_the_manual_states_every_limit():
    stated = set(re.findall(r"\d+(?:,\d+)*", PAGE.partition("## Limits")[2]))
    numbers = [v for k, v in vars(limits).items() if k.isupper() and not k.startswith("_")]
    assert {f"{int(each):,}" for each in (*numbers, PLACES)} <= stated
