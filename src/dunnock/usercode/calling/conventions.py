"""The ways that a module may want to be called, and to hand back its logits."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Fill = Callable[[torch.Tensor], object]  # from the ids as they are passed

STATE = re.compile(r"(\w*_)?(states?|hiddens?|h|hx|hc|h0|hs|h_prev|memory|mems|carry|cache)")
POSITION = re.compile(r"(start_|input_)?pos(ition)?|offset|start|t|step")
_TARGETS = re.compile(r"(targets?|labels?|y|ys|tgt_ids)(_\w+)?")
_MASK = re.compile(r"\w*mask")
_INITIALISERS = re.compile(
    r"_?(init|initial|initialize|zero|empty|new|make|create|blank|get_init(ial)?|begin)_?"
    r"(hidden|states?|hidden_states?|h|cache|memory)",
    re.IGNORECASE,
)


def _lower(length: int) -> torch.Tensor:
    return torch.ones(length, length, dtype=torch.bool).tril()


def _additive(length: int) -> torch.Tensor:
    return torch.full((length, length), -torch.inf).triu(1)


_CAUSAL_MASKS: tuple[Callable[[int], torch.Tensor], ...] = (
    _lower,
    _additive,
    lambda length: ~_lower(length),
    lambda length: _lower(length)[None],
    lambda length: _lower(length)[None, None],
    lambda length: ~_lower(length)[None],
)


@dataclass(frozen=True)
class Layout:
    """How ids of shape [1, T] are passed."""

    axes: str  # "BT", "TB" or "T"
    one_hot: int | None = None

    def of(self, ids: torch.Tensor) -> torch.Tensor:
        ids = ids if self.axes == "BT" else ids.t() if self.axes == "TB" else ids[0]
        if self.one_hot is None:
            return ids
        return torch.nn.functional.embedding(ids, torch.eye(self.one_hot))


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    layout: Layout
    fills: Mapping[str, Fill]
    masks: str | None = None  # the argument that is given a causal mask

    def __call__(self, ids: torch.Tensor, **others: object) -> Any:
        passed = self.layout.of(ids)
        values = {name: fill(ids) for name, fill in self.fills.items() if name not in others}
        return self.function(passed, **values, **others)


def parameters_after_ids(function: Callable[..., Any]) -> list[inspect.Parameter]:
    function = function.forward if isinstance(function, torch.nn.Module) else function
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def initial_states(module: torch.nn.Module) -> Iterator[Callable[[], Any]]:
    """The module's own ways to make the state for a batch of one."""
    for name in filter(_INITIALISERS.fullmatch, dir(type(module))):
        if callable(method := getattr(module, name)):
            parameters = inspect.signature(method).parameters.values()
            required = [each.name for each in parameters if each.default is each.empty]
            known = {"device": torch.device("cpu"), "dtype": torch.float32}
            yield _bound(method, [known.get(each, 1) for each in required])


def _bound(method: Callable[..., Any], arguments: list[object]) -> Callable[[], Any]:
    return lambda: method(*arguments)


def layouts(module: torch.nn.Module) -> list[Layout]:
    found = [Layout("BT"), Layout("TB"), Layout("T")]
    parts = list(module.modules())
    recurrent = [
        each for each in parts if isinstance(each, torch.nn.RNNBase | torch.nn.RNNCellBase)
    ]
    if recurrent and not any(isinstance(each, torch.nn.Embedding) for each in parts):
        found += [Layout(each.axes, recurrent[0].input_size) for each in found]
    return found


def calls(module: torch.nn.Module, function: Callable[..., Any], layout: Layout) -> Iterator[Call]:
    """The plainest first: only what is required, and then one optional argument at a time."""
    parameters = parameters_after_ids(function)
    required = [each.name for each in parameters if each.default is each.empty]
    always: dict[str, Fill] = {}
    if any(each.name == "use_cache" for each in parameters):
        always["use_cache"] = lambda _: False
    options = [_fills(name, module, layout) for name in required]
    plain = []
    for chosen in itertools.islice(itertools.product(*options), 64):
        fills = always | {name: fill for name, (fill, _) in zip(required, chosen, strict=True)}
        masks = [name for name, (_, is_mask) in zip(required, chosen, strict=True) if is_mask]
        plain.append(Call(function, layout, fills, masks[0] if masks else None))
        yield plain[-1]
    for name in (each.name for each in parameters if each.default is not each.empty):
        if re.search(r"pad|memory|cross", name) or not re.search(
            rf"^({_TARGETS.pattern}|{_MASK.pattern}|(is_)?causal|start_pos|input_pos)$", name
        ):
            continue
        for call, (fill, is_mask) in itertools.product(plain[:2], _fills(name, module, layout)):
            if fill is not _none:
                yield Call(function, layout, {**call.fills, name: fill}, name if is_mask else None)


def _none(_: torch.Tensor) -> None:
    return None


def _fills(name: str, module: torch.nn.Module, layout: Layout) -> list[tuple[Fill, bool]]:
    """What could be passed under this name, and whether that is a causal mask."""
    ids_as_passed = Layout(layout.axes).of
    fills: list[Fill] = [_none]
    if _TARGETS.fullmatch(name) or name in ("tgt", "trg"):
        fills += [ids_as_passed]
    elif _MASK.fullmatch(name):
        fills += [lambda ids: torch.zeros_like(ids, dtype=torch.bool)] * ("pad" in name)
        fills += [torch.ones_like]
        masks = [] if "pad" in name else [_sized(each) for each in _CAUSAL_MASKS]
        return [*((each, False) for each in fills), *((each, True) for each in masks)]
    elif POSITION.fullmatch(name) or name.startswith("pos"):
        fills = [lambda _: 0, _sized(torch.arange), _sized(lambda n: torch.arange(n)[None]), _none]
        fills = fills[1:] if name.endswith(("s", "ids")) and name != "start_pos" else fills
    elif "causal" in name:
        return [(lambda _: True, True)]
    elif re.fullmatch(r"(\w*_)?len(gth)?s?", name):
        fills = [_sized(lambda length: torch.tensor([length])), _sized(int)]
    elif name == "device":
        fills = [lambda _: torch.device("cpu")]
    elif STATE.fullmatch(name):
        fills = [*map(_ignoring_ids, initial_states(module)), _none]
    return [(each, False) for each in fills]


def _sized(make: Callable[[int], object]) -> Fill:
    return lambda ids: make(ids.shape[1])


def _ignoring_ids(make: Callable[[], object]) -> Fill:
    return lambda _: make()


def tensors_in(result: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each float tensor with the way to it. What is called logits comes first."""
    if isinstance(result, torch.Tensor):
        if result.is_floating_point():
            yield path, result
    elif len(path) < 2:
        parts = _parts(result)
        for key in sorted(parts, key=lambda key: (key != "logits", "logit" not in str(key))):
            yield from tensors_in(parts[key], (*path, key))


def follow(result: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        result = _parts(result)[key]
    return result


def _parts(result: Any) -> Mapping[Any, Any]:
    if isinstance(result, Mapping):
        return result
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    if dataclasses.is_dataclass(result):
        return {each.name: getattr(result, each.name) for each in dataclasses.fields(result)}
    return getattr(result, "__dict__", {})
