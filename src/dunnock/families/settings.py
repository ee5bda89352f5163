"""A model's settings: the user's, over the checkpoint's, over the family's defaults."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from dunnock.checkpoints import Checkpoint
from dunnock.checkpoints.discovery import nearby_folders
from dunnock.checkpoints.literals import groups_in
from dunnock.errors import DunnockError, shown, suggestion
from dunnock.options import Choice, Flag, Integer, Kind, Number, checked

LONGEST_CONTEXT = 1 << 24  # positions are exact in float32 up to here
_SIZE = Integer(1, 1 << 28)
_REQUIRED: Any = object()
# Every project has its own names for these.
_SYNONYMS = (
    ("n_head", "n_heads", "num_heads", "heads", "nhead", "nheads", "num_attention_heads"),
    ("n_kv_head", "n_kv_heads", "num_key_value_heads"),
    (
        "n_embd",
        "emb_dim",
        "embed_size",
        "embed_dim",
        "dim",
        "d_model",
        "dim_embedding",
        "hidden_size",
    ),
    ("n_layer", "n_layers", "num_layers", "layers", "num_hidden_layers"),
    ("vocab_size", "vocab"),
    (
        "block_size",
        "sequence_len",
        "max_seq_len",
        "context_length",
        "ctx_len",
        "seq_length",
        "max_len",
    ),
    ("n_positions", "max_position_embeddings"),
    ("bias", "use_bias"),
)
_TRAINING_ONLY = re.compile(r"drop_rate|dropout(_p|_rate)?")


def _spellings(name: str) -> tuple[str, ...]:
    """The name itself comes first."""
    synonyms = next((group for group in _SYNONYMS if name in group), ())
    return tuple(dict.fromkeys((name, *synonyms)))


class Settings:
    """Remembers what was asked for, so that a setting which nothing reads is an error."""

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, object]) -> None:
        self._path = checkpoint.path
        self._recorded = checkpoint.settings
        self._overrides = overrides
        self._values = {**checkpoint.settings, **overrides}
        self.used: dict[str, Any] = {}
        self.assumptions: list[str] = []
        self._read: set[str] = set()  # in every spelling

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def is_overridden(self, name: str) -> bool:
        return name in self._overrides

    def get(self, name: str, kind: Kind | None = None, default: Any = None) -> Any:
        """A null counts as absent."""
        spelling = self._spelling(name)
        if (value := self._values.get(spelling)) is None:
            if default is _REQUIRED:
                raise DunnockError(
                    f"The files of {self._path} do not record {name}. Give it with "
                    f"--set {name}=VALUE, or in `settings`.{self._misspelt(name)}"
                )
            value = default
        elif kind:
            value = checked(f"The setting {spelling} of {self._path}", kind, value)
        self.used[name] = value
        self._read.update(_spellings(name))
        return value

    def _misspelt(self, name: str) -> str:
        near = (each for each in self._overrides if suggestion(each, _spellings(name)))
        return "".join(
            f" {shown(each)} is no name for it." for each in near if each not in self._read
        )

    def _spelling(self, name: str) -> str:
        spellings = _spellings(name)
        given = [each for each in spellings if each in self._overrides]
        if len(given) > 1:
            raise DunnockError(f"{' and '.join(given)} are the same setting. Give only one.")
        recorded = [each for each in spellings if self._values.get(each) is not None]
        return (given or recorded or [name])[0]

    def assumed(self, name: str, kind: Kind, guess: Any, otherwise: str) -> Any:
        """A setting that changes the maths and leaves no trace, so that a guess is said aloud."""
        if not self.is_given(name):
            self.assume(f"The files do not record {name}, so it is taken as {guess}. {otherwise}")
        return self.get(name, kind, guess)

    def is_given(self, name: str) -> bool:
        return self._values.get(self._spelling(name)) is not None

    def embedding_shape(self, stored: tuple[int, ...]) -> tuple[int, int]:
        """The vocabulary and the width. Recorded values must agree with the tensors."""
        return self.size("vocab_size", stored[0]), self.size("n_embd", stored[1])

    def layers(self, stored: int) -> int:
        return self.size("n_layer", max(stored, 1))

    def heads(self, width: int, usual: int | None = None) -> int:
        """No shape shows this. `usual` is the family's own count for the width, if it has one."""
        if self.is_given("n_head"):
            heads = self.size("n_head")
        elif nearby := self._heads_nearby(width):
            heads = self.size("n_head", nearby)
        elif usual:
            heads = self.assumed("n_head", _SIZE, usual, "If that is wrong, pass --set n_head=N.")
        else:
            heads = self.size("n_head")
        self.require(
            width % heads == 0, f"n_head is {heads}, which does not divide the width {width}"
        )
        return heads

    def _heads_nearby(self, width: int) -> int | None:
        """From a config.py, if all of its presets that could be this model agree."""
        for folder in nearby_folders(self._path):
            if not (path := folder / "config.py").is_file():
                continue
            counts = set()
            for group in groups_in(path):
                widths, heads = (
                    [group[k] for k in _spellings(n) if k in group] for n in ("n_embd", "n_head")
                )
                if heads and all(each == width for each in widths):
                    counts.add(None if isinstance(heads[0], list) else heads[0])
            if len(counts) == 1 and isinstance(count := counts.pop(), int) and count > 0:
                self.assume(f"n_head is {count}, as in {path}.")
                return count
        return None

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
        return {name: value for name, value in self._values.items() if name not in self._read}

    def switch_off(self, name: str) -> None:
        """Accepts that the user has cancelled a recorded setting which nothing reads."""
        if name in self._overrides and name in self._recorded:
            self.get(name)

    def assume(self, assumption: str) -> None:
        if assumption not in self.assumptions:
            self.assumptions.append(assumption)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise self.unfit(problem)

    def unfit(self, problem: str) -> DunnockError:
        return DunnockError(f"Cannot run {self._path}: {problem}.")

    def finish(self) -> None:
        for name in sorted(self._overrides.keys() - self._read):
            if _TRAINING_ONLY.fullmatch(name):
                continue
            hint = suggestion(name, self.used) or f" It has {', '.join(self.used)}."
            raise DunnockError(f"This model has no setting {shown(name)}.{hint}")
