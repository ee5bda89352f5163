"""A real server, on a free port of the loopback address."""

import contextlib
import threading
import time

from dunnock.server.app import create_app
from dunnock.server.listening import address_of, listen, server_for

NAME = "tiny"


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
