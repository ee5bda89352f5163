"""Learning how a module is called, by calling it and confirming by shape and causality."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dunnock.errors import DunnockError
from dunnock.usercode.calling.conventions import Layout, calls, follow, layouts, tensors_in
from dunnock.usercode.calling.snapshot import Snapshot
from dunnock.usercode.guard import user_code
from dunnock.usercode.setting_names import Role, role_of

_OTHER_METHODS = ("forward_with_states", "logits", "get_logits", "forward_logits", "forward_full")
_SHORT = 7
_MULTIPLES = (64, 256)  # of nearly every chunk's length
_MOST_PADDING = 1024  # rows by which the head and the embedding may differ


@dataclass(frozen=True)
class Reading:
    """Where the logits are in what a call returns."""

    path: tuple[Any, ...]
    width: int
    is_transposed: bool  # [V, T]
    all_positions: bool
    head: Callable[[torch.Tensor], torch.Tensor] | None = None
    note: str | None = None
    rows: int | None = None  # that are kept, if the head is padded beyond the embedding

    def of(self, result: Any) -> torch.Tensor:
        found: torch.Tensor = follow(result, self.path)
        if self.is_transposed:
            found = found.reshape(self.width, -1).t()
        found = found.reshape(-1, self.width)
        found = found if self.all_positions else found[-1:]
        return (self.head(found) if self.head else found)[:, : self.rows]


@dataclass(frozen=True)
class Way:
    call: Callable[[torch.Tensor], Any]
    reading: Reading
    sees_past: bool = False
    is_causal: bool = False

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        return self.reading.of(self.call(ids))

    @property
    def merit(self) -> tuple[bool, bool, bool, bool]:
        return self.sees_past, not self.reading.head, self.is_causal, self.reading.all_positions


def agree(one: torch.Tensor, other: torch.Tensor, tolerance: float = 1e-4) -> bool:
    return one.shape == other.shape and difference(one, other) <= tolerance * _scale(one)


def difference(one: torch.Tensor, other: torch.Tensor) -> float:
    gaps = torch.where(one == other, 0, one - other)  # masked rows are infinite in both
    return float(gaps.abs().nan_to_num(torch.inf, torch.inf).max())


def _scale(logits: torch.Tensor) -> float:
    return float(logits.nan_to_num(0, 0, 0).clamp(-100, 100).abs().max())


class Prober:
    def __init__(self, module: torch.nn.Module, context: int | None) -> None:
        self.module, self.snapshot = module, Snapshot(module)
        self._context = context
        self._tables = _token_tables(module)
        sizes = [each.shape[0] for each in self._tables[:1]]
        sizes = sizes or [each.one_hot for each in layouts(module) if each.one_hot]
        self._probed_rows = min([64, *sizes])
        self.errors: list[DunnockError] = []
        self.has_run = False
        self.length = min(_SHORT, context or _SHORT)  # at which the best way was found

    @property
    def needs_long_texts(self) -> bool:
        return self.length > _SHORT

    def ids(self, length: int, seed: int = 0) -> torch.Tensor:
        """The lowest ids are avoided, since they are often padding, which a model may mask."""
        rows = self._probed_rows
        lowest = 4 if rows > 8 else 0
        generator = torch.Generator().manual_seed(seed)
        steps = torch.randint(1, max(rows - lowest, 2), (1, length), generator=generator)
        return lowest + steps.cumsum(1) % (rows - lowest)  # no id follows itself

    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        self.snapshot.restore()
        with user_code():
            return function(*arguments)

    def takes(self, way: Way, length: int) -> bool:
        with contextlib.suppress(DunnockError):
            return len(self.run(way, self.ids(length))) in (1, length)
        return False

    def best_way(self, chunks: Sequence[int] = ()) -> Way | None:
        """Some models take only whole windows, or whole chunks."""
        longer = [
            each for each in (*chunks, *_MULTIPLES) if _SHORT < each <= (self._context or each)
        ]
        for length in dict.fromkeys([self.length, *filter(None, [self._context]), *longer]):
            # In the wrong layout each token is a text of its own, and sees no other.
            blind = None
            for layout in layouts(self.module):
                if (way := self._best_in(layout, length)) and way.sees_past:
                    self.length = length
                    return way
                blind = blind or way
            if blind:
                self.length = length
                return blind
        return None

    def _best_in(self, layout: Layout, length: int) -> Way | None:
        best = None
        for way in self._ways(layout, length):
            if best is None or (way.merit > best.merit and self._continues(best, way, length)):
                best = way
            if all(best.merit):
                break
        return best

    def _continues(self, plain: Way, other: Way, length: int) -> bool:
        """A way to get every position must end in the logits that the plain call gives."""
        if plain.reading.all_positions or plain.merit[:2] < other.merit[:2]:
            return True
        ids = self.ids(length)
        return agree(self.run(plain, ids)[-1], self.run(other, ids)[-1])

    def _ways(self, layout: Layout, length: int) -> Iterator[Way]:
        ids = self.ids(length)
        methods: list[Any] = [getattr(self.module, name, None) for name in _OTHER_METHODS]
        for function in filter(callable, [self.module, *methods]):
            for call in calls(self.module, function, layout):
                try:
                    result = self.run(call, ids)
                    if reading := self.reading(result, length):
                        yield self._examined(Way(call, reading), ids)
                    self.has_run |= result is not None and layout.axes == "BT"
                except DunnockError as error:
                    self.errors.append(error)

    def _examined(self, way: Way, ids: torch.Tensor) -> Way:
        logits = self.run(way, ids)
        if logits.isnan().any():
            raise DunnockError("The model gives NaN. Its weights may be from a run that diverged.")
        earlier, later = ids.clone(), ids.clone()
        earlier[0, :-1], later[0, -1] = ids[0, 1:], ids[0, -2 % ids.shape[1]]
        sees_past = not agree(logits[-1], self.run(way, earlier)[-1], 1e-6)
        is_causal = len(logits) > 1 and agree(logits[:-1], self.run(way, later)[:-1], 1e-5)
        return replace(way, sees_past=sees_past, is_causal=is_causal)

    def reading(self, result: Any, length: int) -> Reading | None:
        found = []
        for path, tensor in tensors_in(result):
            sizes = [size for size in tensor.shape if size != 1]
            if len(sizes) == 1 or (len(sizes) == 2 and length in sizes):
                is_transposed = len(sizes) == 2 and sizes[0] != length
                whole = len(sizes) == 2 or length == 1
                found.append(Reading(path, sizes[-1 + is_transposed], is_transposed, whole))
        for reading in found:
            if self._is_vocabulary(reading.width):
                rows = reading.of(result)
                if (rows >= 0).all() and agree(rows.sum(-1), torch.ones(len(rows))):
                    reading = replace(reading, head=torch.log)
                sizes = [len(table) for table in self._tables]
                is_padded = sizes and max(sizes) < reading.width
                return replace(reading, rows=sizes[0]) if is_padded else reading
        headed = (self._with_head(reading) for reading in found)
        return next(filter(None, headed), None)

    def _is_vocabulary(self, width: int) -> bool:
        if not self._tables:
            return width > 1
        rows, inner = self._tables[0].shape
        is_near = abs(width - rows) <= min(_MOST_PADDING, rows // 2) and width != inner
        return is_near or any(width == each.shape[0] for each in self._tables)

    def _with_head(self, reading: Reading) -> Reading | None:
        """What the module returns may be hidden states."""
        for name, part in self.module.named_modules():
            is_linear = isinstance(part, torch.nn.Linear) and part.in_features == reading.width
            if is_linear and self._is_vocabulary(part.out_features):
                holder = self.module.get_submodule(name.rpartition(".")[0])
                if isinstance(holder, torch.nn.Sequential):
                    name, part = name.rpartition(".")[0], holder
                note = f"The module returns hidden states, so its {name} is applied to them."
                return replace(reading, head=part, note=note)
        if self._tables and (table := self._tables[0]).shape[1] == reading.width:
            note = "The module returns hidden states and has no head, so its embedding is used."
            return replace(reading, head=lambda hidden: hidden @ table.t(), note=note)
        return None

    def shortest(self, way: Way) -> int:
        lengths = range(1, min(self.length, _MULTIPLES[0]))
        return next((each for each in lengths if self.takes(way, each)), self.length)


def _token_tables(module: torch.nn.Module) -> list[torch.Tensor]:
    """The embeddings that could be of tokens, the likeliest first."""
    tables = {
        name: part.weight
        for name, part in module.named_modules()
        if isinstance(part, torch.nn.Embedding)
        and not any(word in name.lower() for word in ("pos", "wpe", "type", "segment", "rel"))
        and role_of(name.rpartition(".")[2]) is not Role.CONTEXT
    }
    return list(tables.values())
