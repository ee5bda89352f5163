"""A model's settings: the user's, over the checkpoint's, over the family's defaults."""

from collections.abc import Iterable, Mapping
from typing import Any

from dunnock.checkpoints import Checkpoint
from dunnock.errors import DunnockError, shown, suggestion
from dunnock.options import Choice, Flag, Integer, Kind, Number, checked

LONGEST_CONTEXT = 1 << 24  # positions are exact in float32 up to here
_SIZE = Integer(1, 1 << 28)
_REQUIRED: Any = object()


class Settings:
    """Remembers what was asked for, so that a setting which nothing reads is an error."""

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, object]) -> None:
        self._path = checkpoint.path
        self._recorded = checkpoint.settings
        self._overrides = overrides
        self._values = {**checkpoint.settings, **overrides}
        self.used: dict[str, Any] = {}
        self.assumptions: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def is_overridden(self, name: str) -> bool:
        return self._overrides.get(name) is not None

    def get(self, name: str, kind: Kind | None = None, default: Any = None) -> Any:
        """A null counts as absent."""
        if (value := self._values.get(name)) is None:
            if default is _REQUIRED:
                raise DunnockError(
                    f"The files of {self._path} do not record {name}. Give it with "
                    f"--set {name}=VALUE, or in `settings`."
                )
            value = default
        elif kind:
            value = checked(f"The setting {name} of {self._path}", kind, value)
        self.used[name] = value
        return value

    def size(self, name: str, default: int = _REQUIRED) -> int:
        return int(self.get(name, _SIZE, default))

    def optional_size(self, name: str) -> int | None:
        size: int | None = self.get(name, _SIZE)
        return size

    def number(self, name: str, default: float = _REQUIRED) -> float:
        return float(self.get(name, Number(0), default))

    def flag(self, name: str, default: bool) -> bool:
        return bool(self.get(name, Flag(), default))

    def choice(self, name: str, choices: Iterable[str], default: str = _REQUIRED) -> str:
        return str(self.get(name, Choice(tuple(choices)), default))

    def context(self, trained: int, *, can_grow: bool) -> int:
        """The `context` setting. A table of positions cannot be outgrown, but RoPE can."""
        most = LONGEST_CONTEXT if can_grow else min(trained, LONGEST_CONTEXT)
        context = int(self.get("context", Integer(1, most), min(trained, most)))
        if context > trained:
            self.assume(f"The context is {context}, past the {trained} that the model records.")
        return context

    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self._values.items() if name not in self.used}

    def switch_off(self, name: str) -> None:
        """Accepts that the user has cancelled a recorded setting which nothing reads."""
        if name in self._overrides and name in self._recorded:
            self.used[name] = self._overrides[name]

    def assume(self, assumption: str) -> None:
        self.assumptions.append(assumption)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise self.unfit(problem)

    def unfit(self, problem: str) -> DunnockError:
        return DunnockError(f"Cannot run {self._path}: {problem}.")

    def finish(self) -> None:
        for name in self._overrides.keys() - self.used.keys():
            hint = suggestion(name, self.used) or f" It has {', '.join(self.used)}."
            raise DunnockError(f"This model has no setting {shown(name)}.{hint}")
