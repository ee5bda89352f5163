"""Serve a model over OpenAI's API, with a playground."""

import argparse
import contextlib
import ipaddress
import logging
import os
import re
import signal
import socket
from pathlib import Path
from typing import Any

from dunnock.cli.model_flags import add_model_flags, chosen_source, load_model
from dunnock.cli.model_words import model_words
from dunnock.cli.option_flags import SHORT_K, add_option_flags, given_options, in_force
from dunnock.cli.terminal import Output
from dunnock.errors import DunnockError, shown
from dunnock.extras import require_extra
from dunnock.notices import logger, notice, once_for_each
from dunnock.options import Integer, Text, checked, checked_options, resolve
from dunnock.server import PLACES

_KEY_VARIABLE = "DUNNOCK_API_KEY"
_MOST_NOTES = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("server")
    group.add_argument(
        "--host",
        metavar="ADDRESS",
        default="127.0.0.1",
        help="Where to listen; 0.0.0.0 is everywhere. Default: 127.0.0.1, this machine alone.",
    )
    group.add_argument(
        "--port", metavar="N", type=int, default=8000, help="0 takes a free one. Default: 8000."
    )
    group.add_argument(
        "--name", metavar="NAME", help="What clients call the model. Default: its file or hub name."
    )
    group.add_argument(
        "--api-key", metavar="KEY", help=f"Clients must send this. Default: ${_KEY_VARIABLE}."
    )
    group.add_argument(
        "--allow-host",
        metavar="NAME",
        action="append",
        default=[],
        help="A name by which clients reach this server, besides localhost. Repeatable.",
    )
    group.add_argument(
        "--max-requests",
        metavar="N",
        type=int,
        default=PLACES,
        help=f"How many may run or wait; more get a 429. Default: {PLACES}.",
    )
    add_option_flags(parser)
    parser.set_defaults(show=None)


def execute(arguments: argparse.Namespace) -> int:
    require_extra("Serving", "serve", "fastapi", "uvicorn", "prometheus_client")
    from dunnock.server.app import create_app
    from dunnock.server.listening import address_of, listen, server_for

    defaults, key, hosts = _defaults(arguments), _api_key(arguments), _hosts(arguments)
    places = checked("--max-requests", Integer(1), arguments.max_requests)
    port = checked("--port", Integer(0, 65535), arguments.port)
    name = _name(arguments)
    # The port is taken first, as loading may be slow.
    with listen(checked("--host", Text(), arguments.host), port) as listener:
        model = load_model(arguments)
        words = model_words(arguments)
        app = create_app(
            model, name, defaults, api_key=key, hosts=hosts, places=places, model_words=words
        )
        logger.info("Options: %s", in_force(resolve(defaults, model.info.defaults)))
        if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            notice("Anyone who can reach this address can use the model. Consider --api-key.")
        server = server_for(app)
        signal.signal(signal.SIGTERM, server.handle_exit)  # it may come as soon as this is said
        Output().write(f"Serving {name} at {address_of(listener)}\n")
        with _each_note_once():
            server.run([listener])
    if server.was_interrupted:
        raise KeyboardInterrupt
    return 0


def _defaults(arguments: argparse.Namespace) -> dict[str, Any]:
    given = given_options(arguments)
    if SHORT_K in given:
        given["top_k"] = given.pop(SHORT_K)
    if reports := given.keys() & {"logprobs", "explain"}:
        raise DunnockError(
            f"--{min(reports)} changes the shape of an answer, so each request must ask for it. "
            "Drop the flag."
        )
    return checked_options(given)


def _api_key(arguments: argparse.Namespace) -> str | None:
    key = os.environ.get(_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    # An empty one is most likely a variable that was never set, and must not open the server.
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise DunnockError(
            f"The API key (--api-key or ${_KEY_VARIABLE}) is empty, or has a space or a character "
            "outside ASCII. Give another, or none."
        )
    return key


def _hosts(arguments: argparse.Namespace) -> list[str]:
    for host in arguments.allow_host:
        if not re.fullmatch(r"[\w.-]+", host, re.ASCII):
            raise DunnockError(
                f"--allow-host takes a bare name, such as models.example, not {shown(host)}."
            )
    return [*arguments.allow_host, arguments.host, socket.gethostname()]


def _name(arguments: argparse.Namespace) -> str:
    """Clients are not told where the files are."""
    if arguments.name is not None:
        return str(checked("--name", Text(), arguments.name))
    source = os.path.expanduser(chosen_source(arguments))
    name = Path(os.path.abspath(source)).name if os.path.exists(source) else source
    return os.fsencode(name).decode(errors="replace")


def _each_note_once() -> contextlib.AbstractContextManager[None]:
    """Requests cause notes, and must not be able to flood the log."""
    return once_for_each(logging.LogRecord.getMessage, _MOST_NOTES)
