"""How the tensors that a module wants compare with those that a checkpoint holds."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from dunnock.errors import listed

Shapes = Mapping[str, tuple[int, ...]]

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
# Buffers that the module fills or resizes itself as it runs.
_SCRATCH = re.compile(r"cache|(^|\.)(hidden|state)$")


@functools.cache
def _pattern(name: str) -> str:
    return _INDEX.sub("#", name)


def _unwrapped(names: Iterable[str]) -> dict[str, str]:
    return {_WRAPPERS.sub("", name): name for name in names}


def views(names: Iterable[str]) -> list[dict[str, str]]:
    """Each way to read the stored names, as a map to them: as they are, or under some prefix."""
    found = [whole := _unwrapped(names)]
    for depth in (1, 2, 3):
        prefixes = [".".join(name.split(".")[:depth]) + "." for name in whole]
        for prefix in dict.fromkeys(prefixes):
            # A model is a large part of its file. An averaged copy of it may be as large.
            is_large = prefixes.count(prefix) >= max(2, len(whole) // 4)
            if is_large and not _INDEX.search(prefix):  # an item of a list is only a layer
                inside = (name for name in whole if name.startswith(prefix))
                found.append({name.removeprefix(prefix): whole[name] for name in inside})
    return found


@dataclass(frozen=True)
class Fit:
    names: dict[str, str]  # from the module's to the checkpoint's
    lacking: list[str]
    unsaved: list[str]  # buffers, which the constructor has filled
    misshapen: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]  # as built, and as stored
    misplaced: list[str]  # stored, and of a kind that the module has: another layer, a bias
    spare: list[str]  # stored, and with no place in the module
    counts: dict[str, tuple[int, int]]  # lists whose lengths differ: as built, and as stored

    @property
    def fits(self) -> bool:
        return bool(self.names) and not (self.lacking or self.misshapen or self.misplaced)

    @property
    def cost(self) -> int:
        """Counted by kind of tensor, so that it does not grow with the number of layers."""
        axes = {
            (_pattern(name), axis)
            for name, (built, stored) in self.misshapen.items()
            for axis in range(len(built) + 1)
            if built[axis : axis + 1] != stored[axis : axis + 1]
        }
        present = set(map(_pattern, self.names))
        absent = {_pattern(name) for name in (*self.lacking, *self.misplaced, *self.spare)}
        return 2 * len(axes) + 8 * len(absent - present) + 4 * len(self.counts) + (not self.fits)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Each size that is wrong, with what it should be."""
        pairs = (zip(*shapes, strict=False) for shapes in self.misshapen.values())
        wrong = [pair for each in pairs for pair in each if pair[0] != pair[1]]
        return list(dict.fromkeys([*wrong, *self.counts.values()]))

    def problems(self) -> str:
        parts = [
            f"{name} is {list(stored)} in the checkpoint but {list(built)} in the module"
            for name, (built, stored) in list(self.misshapen.items())[:3]
        ]
        if self.lacking:
            parts.append(f"the checkpoint lacks {listed(self.lacking, 4)}")
        if extra := [*self.misplaced, *self.spare]:
            parts.append(f"the module has no place for {listed(extra, 4)}")
        return "; ".join(parts)


def compare(module: torch.nn.Module, stored: Shapes) -> Fit:
    state = {k: v for k, v in module.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    options = views(stored)
    for child, _ in module.named_children():  # the module may wrap the one that was saved
        options += [{f"{child}.{k}": v for k, v in each.items()} for each in options[:2]]
    view = max(options, key=lambda each: len(each.keys() & state.keys()))
    names = {name: view[name] for name in state if name in view}
    loaded = {id(state[name]) for name in names}
    absent = [name for name in state if id(state[name]) not in loaded]
    lacking = [n for n in absent if isinstance(state[n], torch.nn.Parameter) or "running_" in n]
    misshapen = {}
    for name in list(names):
        if torch.nn.parameter.is_lazy(state[name]) or state[name].shape == stored[names[name]]:
            continue
        if isinstance(state[name], torch.nn.Parameter) or not _SCRATCH.search(name):
            misshapen[name] = (tuple(state[name].shape), stored[names[name]])
        else:
            del names[name]
    kinds = set(map(_pattern, state))
    for path, child in module.named_modules(remove_duplicate=False):
        kinds |= {_pattern(f"{path}.{name}".lstrip(".")) for name in child._parameters}
        kinds |= {_pattern(f"{path}.bias")} if getattr(child, "bias", 0) is None else set()
    extra = [name for name in view if name not in state]
    misplaced = [name for name in extra if _pattern(name) in kinds]
    used = {view[name] for name in (*state, *misplaced) if name in view}
    built, saved = list_lengths(state), list_lengths(view)
    return Fit(
        names,
        lacking,
        [name for name in absent if name not in lacking],
        misshapen,
        misplaced,
        [name for name in stored if name not in used],
        {k: (built[k], saved[k]) for k in built if k in saved and built[k] != saved[k]},
    )


def sizes_by_layer(stored: Shapes) -> list[tuple[int, ...]]:
    """What a setting with a size for each layer could be. A matrix may stack up to four gates."""
    kinds: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for name, shape in stored.items():
        if _INDEX.search(name) and len(shape) > 1:
            kinds[_pattern(name)].append(shape)
    found = []
    for shapes in kinds.values():
        rows, columns = tuple(each[0] for each in shapes), tuple(each[1] for each in shapes)
        for gates in (1, 2, 3, 4):
            if not any(size % gates for size in rows):
                found.append(tuple(size // gates for size in rows))
        found += [columns, (columns[0], *rows)]
    return list(dict.fromkeys(found))


def list_lengths(names: Iterable[str]) -> dict[str, int]:
    """The number of items in each list of modules."""
    lengths: dict[str, int] = defaultdict(int)
    for name in names:
        for index in _INDEX.finditer(name):
            holder = _pattern(name[: index.start()])
            lengths[holder] = max(lengths[holder], int(index[0]) + 1)
    return dict(lengths)
