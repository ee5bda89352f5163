"""Several clients at once, and clients that leave, stall or never finish asking."""

import contextlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from dunnock.server import limits
from dunnock.server.listening import listen
from support.serving import HTTP, metric, refusal, serving, wait_until

LONG = {"prompt": "a", "max_tokens": limits.NEW_TOKENS}


class Brake:
    """A processor that counts tokens, and slows them so that a long text outlasts any test."""

    def __init__(self):
        self.tokens = 0
        self.released = threading.Event()
        self.released.set()

    def __call__(self, ids, logits):
        self.tokens += 1
        self.released.wait()
        time.sleep(0.01 if ids[0] == ord("a") else 0)
        if ids[0] == ord("!") and len(ids) > 3:
            raise ValueError("a fault")
        return logits


@pytest.fixture
def brake():
    return Brake()


def text_of(url, **fields):
    response = HTTP.post(f"{url}/v1/completions", json=fields)
    if not fields.get("stream"):
        return response.json()["choices"][0]["text"]
    events = [json.loads(each[len("data: ") :]) for each in response.text.split("\n\n")[:-2]]
    return "".join(each["choices"][0]["text"] for each in events)


@contextlib.contextmanager
def asking(url, fields, missing=0, route=b"/v1/completions"):
    """A client that sends a request, less its last `missing` bytes, and reads nothing."""
    body = json.dumps(fields).encode()
    head = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", urlsplit(url).port))
        client.sendall(head % (route, len(body)) + body[: len(body) - missing])
        yield client


def reaches(url, name, value, **labels):
    wait_until(lambda: metric(url, f"dunnock_{name}", **labels) == value)


def test_overlapping_requests_each_equal_their_lone_run(tiny):
    asks = [{"prompt": "ab" * (n + 1), "max_tokens": 20 + 7 * n, "seed": n} for n in range(24)]
    expected = [tiny.generate(**each).text for each in asks]
    with serving(tiny) as url, ThreadPoolExecutor(12) as pool:
        found = pool.map(lambda ask: text_of(url, **ask, stream=ask["seed"] % 2 == 0), asks)
        assert list(found) == expected
        reaches(url, "requests_total", 24, route="/v1/completions", status="200")
        assert metric(url, "dunnock_completion_tokens_total") == sum(a["max_tokens"] for a in asks)
        assert metric(url, "dunnock_prompt_tokens_total") == sum(len(a["prompt"]) for a in asks)
        assert metric(url, "dunnock_first_token_seconds_count") == 12


def test_requests_share_steps_and_the_prefix_cache_on_one_thread(tiny, brake, monkeypatch):
    scheduler, steps = tiny._speaker.scheduler, []
    run = scheduler._run

    def recording(program, cache, spans):
        steps.append((threading.get_ident(), [(span[1], len(span[0])) for span in spans]))
        return run(program, cache, spans)

    monkeypatch.setattr(scheduler, "_run", recording)
    with serving(tiny, defaults={"processors": [brake]}) as url, asking(url, LONG):
        reaches(url, "running_prompts", 1)
        for end in "xy":
            text_of(url, prompt="b" * 100 + end, max_tokens=1)
    assert [spans[1] for _, spans in steps if len(spans) == 2] == [(0, 101), (96, 5)]
    assert len({thread for thread, _ in steps}) == 1


def test_a_step_holds_up_nothing_but_text(tiny, brake):
    brake.released.clear()
    with serving(tiny, defaults={"processors": [brake]}) as url, asking(url, LONG):
        try:
            wait_until(lambda: brake.tokens)
            assert HTTP.get(f"{url}/health").is_success
            refusal(HTTP.post(f"{url}/v1/completions", json={"prompt": "a", "regex": "("}))
        finally:
            brake.released.set()


def test_ranking_holds_up_no_other_request(tiny):
    ranking, released = threading.Event(), threading.Event()

    def rank(prompt, completions):
        if prompt == "slow":
            ranking.set()
            released.wait(60)
        return [0] * len(completions)

    with serving(tiny, defaults={"rank": rank}) as url, asking(url, {"prompt": "slow"}):
        assert ranking.wait(60)
        assert text_of(url, prompt="b", regex="ok") == "ok"
        assert metric(url, "dunnock_requests_total") == 1
        released.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(tiny, brake, stream):
    with serving(tiny, defaults={"processors": [brake]}, places=1) as url:
        with asking(url, LONG | {"stream": stream}):
            reaches(url, "running_prompts", 1)
            full = HTTP.post(f"{url}/v1/completions", json=LONG)
            assert (refusal(full, 429)["code"], full.headers["retry-after"]) == (
                "rate_limit_exceeded",
                "1",
            )
        reaches(url, "running_prompts", 0)
        reaches(url, "requests_total", 1, status="499")
        assert brake.tokens < limits.NEW_TOKENS
        wait_until(lambda: not tiny._speaker.scheduler.pool.in_use)
        for _ in range(20):  # the place is free again by the time that an answer has come
            assert text_of(url, prompt="b", regex="ok", stream=stream) == "ok"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_leaves_the_queue_never_runs(tiny, stream):
    prompts = set()

    def note(ids, logits):
        prompts.add(ids[0])
        time.sleep(0.001)
        return logits

    with serving(tiny, defaults={"processors": [note]}) as url:
        with asking(url, LONG | {"n": 64, "max_tokens": 4000}):  # it fills the batch
            reaches(url, "running_prompts", 1)
            with asking(url, {"prompt": "q", "stream": stream}):
                reaches(url, "prompt_tokens_total", 2)
            reaches(url, "open_requests", 1)
        text_of(url, prompt="z", max_tokens=1)
    assert prompts == set(b"az")


def test_a_request_that_fails_midway_harms_no_other(tiny, brake):
    fields = {"prompt": "a", "max_tokens": 60, "seed": 1}
    with serving(tiny, defaults={"processors": [brake]}) as url, ThreadPoolExecutor(1) as pool:
        other = pool.submit(text_of, url, **fields, stream=True)
        wait_until(lambda: brake.tokens)
        failing = {"prompt": ["!", "a"], "max_tokens": 9000}
        assert "a fault" in refusal(HTTP.post(f"{url}/v1/completions", json=failing))["message"]
        streamed = HTTP.post(f"{url}/v1/completions", json=failing | {"stream": True})
        assert "a fault" in json.loads(streamed.text.split("data: ")[-1])["error"]["message"]
        assert other.result() == tiny.generate(**fields).text
        reaches(url, "running_prompts", 0)


def test_a_stream_that_fails_sends_all_that_came_before(tiny):
    def fail_late(ids, logits):
        if ids[0] == ord("!") and len(ids) > 100:
            raise ValueError("a fault")
        return logits

    fields = {"prompt": ["!", "a"], "regex": "x{150}", "stream": True}
    with serving(tiny, defaults={"processors": [fail_late]}) as url:
        text = HTTP.post(f"{url}/v1/completions", json=fields).text
    *chunks, failure = (json.loads(each) for each in text.split("data: ")[1:])
    assert "a fault" in failure["error"]["message"]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(each["text"] for each in choices if each["index"] == 0) == "x" * 100
    # The other prompt was cancelled, and must not pass for a text that reached its length.
    assert {each["finish_reason"] for each in choices} == {None}


def test_a_later_prompts_failure_ends_the_earlier_ones(tiny, brake):
    fields = {"prompt": ["a", "!"], "max_tokens": 300}
    with serving(tiny, defaults={"processors": [brake]}) as url:
        assert "a fault" in refusal(HTTP.post(f"{url}/v1/completions", json=fields))["message"]
    assert brake.tokens < 300


def test_a_body_that_never_ends(tiny, monkeypatch):
    with serving(tiny) as url:
        with asking(url, LONG, missing=1):
            reaches(url, "open_requests", 1)
        reaches(url, "open_requests", 0)
        monkeypatch.setattr(limits, "STALLED_SECONDS", 0.1)
        with asking(url, LONG, missing=1) as client:
            assert client.recv(100).startswith(b"HTTP/1.1 408")


def test_a_page_that_leaves_midway_is_no_fault(tiny, caplog):
    with serving(tiny) as url, asking(url, LONG, missing=1, route=b"/playground/defaults"):
        assert HTTP.get(f"{url}/health").is_success  # by now the first request has been seen
    assert not caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped(tiny, monkeypatch, stream):
    def listen_narrowly(host, port):  # so that a short answer outgrows the socket's buffers
        listener = listen(host, port)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    monkeypatch.setattr("support.serving.listen", listen_narrowly)
    monkeypatch.setattr(limits, "STALLED_SECONDS", 0.5)
    fields = {"prompt": "a", "max_tokens": 150, "logprobs": 20, "explain": True}
    with serving(tiny) as url, asking(url, fields | {"stream": stream}):
        reaches(url, "requests_total", 1, status="499")
        reaches(url, "open_requests", 0)
