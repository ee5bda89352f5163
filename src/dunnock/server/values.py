"""Reading JSON from a client: the body, and one field of it."""

import asyncio
import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

from fastapi import Request

from dunnock.errors import DunnockError, shown, suggestion
from dunnock.files import unique_keys
from dunnock.options import Kind, checked
from dunnock.server import limits
from dunnock.server.errors import ApiError

Fields = dict[str, Any]


async def body_of(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(limits.STALLED_SECONDS):
            parts = request.stream()
            while max(declared, len(body)) <= limits.BODY_BYTES:
                if (part := await anext(parts, None)) is None:
                    return bytes(body)
                body += part
    except TimeoutError:
        raise ApiError(
            f"The body did not arrive within {limits.STALLED_SECONDS:g} seconds. Send it again.",
            status=408,
            headers={"Connection": "close"},
        ) from None
    raise ApiError(
        f"The body is over the limit of {limits.BODY_BYTES:,} bytes. Send less at once.",
        status=413,
        code="request_too_large",
    )


@contextlib.contextmanager
def refusing_depth() -> Iterator[None]:
    """Python's stack may run out in parsing a value, or in quoting one for a message."""
    try:
        yield
    except RecursionError:
        raise ApiError("The body is nested too deeply. Flatten it.") from None


@refusing_depth()
def parsed(body: bytes) -> Fields:
    try:
        value = json.loads(body, object_pairs_hook=unique_keys, parse_constant=_refuse_constant)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ApiError(
            "The body holds half of a surrogate pair, which is no character. Send whole ones."
        ) from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}. Correct it.") from None
    return as_object(value, "The body", None)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def as_object(value: object, name: str, param: str | None) -> Fields:
    """A copy without its nulls, which stand for absent fields."""
    if not isinstance(value, dict):
        raise ApiError(f"{name} must be a JSON object, not {shown(value)}.", param)
    return {key: each for key, each in value.items() if each is not None}


def take(fields: Fields, name: str, kind: Kind, within: str = "") -> Any:
    """Removes a field, and gives its checked value, or None."""
    if name not in fields:
        return None
    try:
        return checked(within + name, kind, fields.pop(name))
    except DunnockError as error:
        raise ApiError(str(error), within + name) from None


def refuse_rest(
    fields: Fields,
    unsupported: Mapping[str, tuple[object, ...]],
    known: Collection[str] = (),
    within: str = "",
) -> None:
    """`unsupported` has OpenAI's other fields, each with its values that ask for nothing."""
    for name, value in fields.items():
        if name not in unsupported:
            hint = suggestion(name[:60], known) or " Remove it."
            raise ApiError(
                f"There is no field {shown(within + name)}.{hint}",
                within + name[:60],
                code="unknown_parameter",
            )
        if not any(type(value) is type(idle) and value == idle for idle in unsupported[name]):
            raise ApiError(
                f"Dunnock cannot honour {within}{name}={shown(value)}. Remove it.",
                within + name,
                code="unsupported_parameter",
            )
