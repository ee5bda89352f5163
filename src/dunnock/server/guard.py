"""Who may ask: no page of another site, and nobody without the key."""

import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from dunnock.errors import shown
from dunnock.server.errors import ApiError


class Guard:
    """Another site can point a name of its own at this address, so only known names are answered.

    It cannot come to own an IP address in that way, so those all are.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, hosts: Iterable[str]) -> None:
        self._app = app
        self._key = api_key and api_key.encode()
        self._hosts = {"localhost", *(name_in(host) for host in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if (name := name_in(host)) not in self._hosts and not _is_address(name):
            return ApiError(
                f"This server does not answer to the name {shown(host)}. Use its address, or start "
                "it with --allow-host.",
                status=403,
                code="unknown_host",
            )
        if origin is not None and origin.lower().partition("://")[2] != host.lower():
            return ApiError(
                f"This server does not answer pages from {shown(origin)}, only its own. Call it "
                "from a program.",
                status=403,
                code="foreign_origin",
            )
        if self._key and not _is_open(scope["path"]):
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._key)
            if scheme.lower() != "bearer" or not is_right:
                return ApiError(
                    "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                    status=401,
                    code="invalid_api_key",
                    headers={"WWW-Authenticate": "Bearer"},
                )
        return None


def name_in(host: str) -> str:
    """A Host header without its port. It is empty if the header is no host at all."""
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return ""
    return (parts.hostname or "").rstrip(".") if parts.netloc == host and "@" not in host else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_open(path: str) -> bool:
    """A browser must load the page before it can be given the key, and a probe has none."""
    return path in ("/", "/health") or path.startswith("/static/")
