"""Joining a Ray cluster, or starting one that stays on this machine's loopback."""

import contextlib
import logging
import os
import re
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from dunnock.errors import DunnockError, shown
from dunnock.extras import require_extra

LOCAL = "local"
_ADDRESS = re.compile(r"local|auto|[^\s/]+:[0-9]{1,5}")
_SECONDS_TO_CONNECT = 10
_OBJECT_STORE_BYTES = 256 << 20  # it holds only prompts and answers, and spills to disk
# $TMPDIR may be too long for the path of a socket. On Windows, Ray's sockets have no path.
_TEMPORARY = None if os.name == "nt" else "/tmp"

# Ray reads these as it is imported, and its processes inherit them.
# Without the second, a thread of Ray Data that outlives a failed job would start a new cluster,
# with none of the settings below.
_ALWAYS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}
_QUIET = {"RAY_DATA_LOG_LEVEL": "CRITICAL", "RAY_BACKEND_LOG_LEVEL": "fatal"}
# This one, whatever its name says, has Ray bind to loopback. Otherwise it opens its ports to the
# network, and finds its own address by the route to a public name server.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def check_address(address: str) -> None:
    require_extra("--ray", "ray", "ray", "pyarrow")
    if "://" in address:
        raise DunnockError(
            f"Ray Data cannot run through {shown(address)}. Run the command on one of the "
            "cluster's nodes, with --ray auto."
        )
    if not _ADDRESS.fullmatch(address):
        raise DunnockError(
            f"--ray takes HOST:PORT, auto, or nothing for a cluster on this machine, not "
            f"{shown(address)}. If that is a file, put it before --ray."
        )


@contextlib.contextmanager
def connected(address: str, cpus: int) -> Iterator[str]:
    """Gives the cluster's address. `cpus` is the size of one that is started here."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment_for(address))
        import ray

        quietly = {"logging_level": logging.CRITICAL, "log_to_driver": False}
        if address == LOCAL:
            folder = tempfile.mkdtemp(prefix="ray-", dir=os.environ.get("RAY_TMPDIR") or _TEMPORARY)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(ray.shutdown)
        try:
            if address == LOCAL:
                context = _started(cpus, folder, quietly)
            else:
                context = ray.init(_reached(address), **quietly)
        except DunnockError:
            raise
        except Exception as error:  # Ray raises many kinds, and its own have no common base
            action = "start a Ray cluster" if address == LOCAL else f"join Ray at {address}"
            raise DunnockError(
                f"Cannot {action}: {str(error).strip().rstrip('.')[:400]}. Put that right, or "
                "drop --ray to run the job in this process."
            ) from error
        yield context.address_info["gcs_address"]


def _environment(address: str) -> dict[str, str]:
    always = _ALWAYS | {name: os.environ.get(name, level) for name, level in _QUIET.items()}
    if address != LOCAL:
        return always
    # With a token of its own, no other user can join, and nothing is left in the home folder.
    is_chosen = any(name.startswith("RAY_AUTH_") for name in os.environ)
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return always | _ON_LOOPBACK | ({} if is_chosen else token)


@contextlib.contextmanager
def environment_for(address: str) -> Iterator[None]:
    """It must begin before any of the user's code runs, which may import Ray for its own ends."""
    variables = _environment(address)
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _reached(address: str) -> str:
    """Ray itself would wait a quarter of an hour for an address where nothing listens."""
    try:
        from ray._private.services import canonicalize_bootstrap_address
    except ImportError:  # it is private, and without it only the quick refusal is lost
        return address
    found: str = canonicalize_bootstrap_address(address)
    host, _, port = found.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
    return found


def _started(cpus: int, folder: str, settings: Mapping[str, object]) -> Any:
    import ray

    # Even with no dashboard and no usage statistics, Ray starts the dashboard's process, which
    # asks three clouds' metadata addresses where it is. No setting stops that, so a Ray whose
    # private names have changed starts no cluster.
    try:
        from ray._private.node import Node

        start_api_server = Node.start_api_server
    except (ImportError, AttributeError) as error:
        raise DunnockError(
            f"Dunnock cannot keep Ray {ray.__version__} to this machine. Upgrade Dunnock, or start "
            "a cluster yourself with `ray start --head` and give --ray auto."
        ) from error
    Node.start_api_server = lambda *_, **__: None
    try:
        return ray.init(
            LOCAL,
            num_cpus=cpus,
            resources={"TPU": 0},  # on finding one, Ray would ask a metadata address too
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            _temp_dir=folder,
            **settings,
        )
    finally:
        Node.start_api_server = start_api_server
