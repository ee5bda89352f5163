"""Libraries that only some features need, and how to get them."""

import importlib.util

from dunnock.errors import DunnockError


def require_extra(feature: str, extra: str, *modules: str) -> None:
    """Imports nothing. The command is in double quotes, which every shell takes."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise DunnockError(
            f'{feature} needs {" and ".join(missing)}. Run `pip install "dunnock[{extra}]"`.'
        )
