"""A real server, on a free port of the loopback address."""

import contextlib
import threading
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dunnock.server.app import create_app
from dunnock.server.listening import address_of, listen, server_for

NAME = "tiny"
# The official client says this of every call to /v1/completions.
LEGACY_ROUTE = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
HTTP = httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


@contextlib.contextmanager
def serving(model, name=NAME, defaults=None, **settings):
    """Yields the base URL, without /v1. `settings` are `api_key`, `hosts` and `places`."""
    server = server_for(create_app(model, name, defaults, **settings))
    server.config.timeout_graceful_shutdown = 10  # a test that fails may leave a request open
    with listen("127.0.0.1", 0) as listener:
        url = address_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            yield url
        finally:
            server.should_exit = True
            thread.join(60)
            assert not thread.is_alive()


def client_of(url, key="none"):
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False, timeout=120)
    closing = {"Connection": "close"}  # so that a client which is dropped holds no socket
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key=key,
        max_retries=0,
        http_client=direct,
        default_headers=closing,
    )


def metric(url, name, **labels):
    """One value from /metrics, as Prometheus reads it."""
    text = HTTP.get(f"{url}/metrics").text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def refusal(response, status=400):
    """The error of a response, which must have this status and OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error
