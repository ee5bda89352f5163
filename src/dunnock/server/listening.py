"""The socket, and uvicorn on it."""

import asyncio
import errno
import logging
import signal
import socket
from types import FrameType
from typing import cast

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from dunnock.errors import DunnockError, shown
from dunnock.server import limits
from dunnock.server.errors import logger

_REFUSED_UPGRADE = ("Unsupported upgrade request", "No supported WebSocket library")


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any that is free."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise DunnockError(
                f"Port {port} of {host} is in use. Name another with --port, or 0 for any."
            ) from error
        raise DunnockError(
            f"Cannot listen on {shown(host)}, port {port}: {error}. Check --host and --port."
        ) from error


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Connection(H11Protocol):
    """It drops a client that stops reading, which would hold a place and delay a shutdown."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, transport))
        self.transport.set_write_buffer_limits(0)
        # asyncio does this only for a socket that was made with its protocol's number.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._deadline = self.loop.call_later(limits.STALLED_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._deadline:
            self._deadline.cancel()


class Server(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no more requests, and finishes those that it has."""

    was_interrupted = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would die of the signal afterwards, though all has gone well."""
        self.should_exit, self.was_interrupted = True, sig == signal.SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # the next Ctrl-C waits for nothing


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Some clients offer HTTP/2 with every request, and uvicorn logs each refusal."""
    return not record.getMessage().startswith(_REFUSED_UPGRADE)


def server_for(app: FastAPI) -> Server:
    logger.addFilter(_is_worth_logging)
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients keep theirs, so that they close first
    )
    return Server(config)
