"""The sort keys that a user's rank function returns, checked."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from dunnock.decoding.results import Completion
from dunnock.decoding.user_functions import called, failure, name_of
from dunnock.errors import DunnockError, shown


def users_keys(
    function: Callable[..., Any], prompt: str, completions: list[Completion]
) -> list[Any]:
    def refusal(fault: str) -> DunnockError:
        return DunnockError(
            f"In rank, {name_of(function)} {fault}. It must return one sort key per completion, "
            "in their order, such as a number or a tuple of numbers. The highest is best."
        )

    lent = list(completions)
    returned = _plain(called("rank", function, prompt, lent))
    if not isinstance(returned, Iterable) or isinstance(returned, str | bytes | Mapping | Set):
        raise refusal(f"returned {shown(returned)}")
    try:
        keys = list(map(_plain, returned))
    except Exception as error:  # a generator runs only now
        raise DunnockError(f"In rank, {name_of(function)} failed with {failure(error)}") from error
    if list(map(id, lent)) != list(map(id, completions)):
        raise refusal("changed the list of completions")
    if len(keys) != len(completions):
        raise refusal(f"returned {len(keys)} keys for {len(completions)} completions")
    for key in keys:
        if not _has_an_order(key):
            raise refusal(f"returned the key {shown(key)}, which has no place in an order")
    try:
        sorted(keys, reverse=True)
    except Exception as error:
        raise refusal(f"returned keys that cannot be compared ({error})") from error
    return keys


def _plain(value: Any) -> Any:
    """Arrays and tensors compare by element, so they become lists or numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _has_an_order(key: Any) -> bool:
    """NaN and sets have none, though sorting them raises nothing."""
    if isinstance(key, tuple | list):
        return all(map(_has_an_order, key))
    with contextlib.suppress(Exception):
        return not isinstance(key, Set) and bool(key == key) and not key < key
    return False
