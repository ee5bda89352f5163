"""Calling a user's own function, so that its failure is an error of one request."""

import traceback
from collections.abc import Callable
from typing import Any

from dunnock.errors import DunnockError


def called(option_name: str, function: Callable[..., Any], *arguments: object) -> Any:
    """What the function returns. Whatever it raises becomes the cause of a `DunnockError`."""
    try:
        return function(*arguments)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise DunnockError(
            f"In {option_name}, {name_of(function)} failed with {failure(error)}"
        ) from error


def name_of(function: object) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(inner, "__name__", type(inner).__name__))


def failure(error: BaseException) -> str:
    """An error caught just above a user's code, and the last line of their file that it passed."""
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if not frames:  # the call itself failed, as with the wrong number of arguments
        return summary
    *_, last = (frame for frame in frames if frame.filename == frames[0].filename)
    source = f"\n    {last.line}" if last.line else ""
    return f"{summary}\n  {last.filename}, line {last.lineno}{source}"
