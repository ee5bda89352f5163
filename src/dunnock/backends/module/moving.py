"""A user's module on a device. It was built for the CPU, and goes on making tensors there."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dunnock.usercode.model import Stepper, UserModel

# These take tensors on two devices on purpose, or keep lengths on the CPU.
_LEFT_ALONE = frozenset({"to", "type_as", "copy_", "_pack_padded_sequence", "_pad_packed_sequence"})
_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "and", "or", "xor", "pow")
) | {"__setitem__"}


class _Gathering(TorchFunctionMode):
    """Where tensors of the CPU meet those of the device, they go to the device.

    A tensor that is written to cannot move, as its views would miss the write. The others go to it.
    """

    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self._place = place

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if len({each.device for each in tensors}) > 1 and name not in _LEFT_ALONE:
            writes = name in _IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__")
            written = tensors[0] if writes else kwargs.get("out")
            place = written.device if isinstance(written, Tensor) else self._place
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(place), (args, kwargs))
        return func(*args, **kwargs)


def moved(model: UserModel, place: torch.device, dtype: torch.dtype) -> UserModel:
    """The module itself moves. Its weights stay in float32, and autocast narrows its products."""
    with torch.inference_mode(False):  # a parameter cannot take an inference tensor's data
        model.module.to(place)
        for part in model.module.modules():
            for name, value in vars(part).items():
                if isinstance(value, Tensor):
                    vars(part)[name] = value.to(place)

    def there(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            if dtype == torch.float32:
                return gathered(*arguments)
            with torch.autocast(place.type, dtype):
                return gathered(*arguments)

        def gathered(*arguments: Any) -> Any:
            if place.type == "cpu":
                return function(*arguments)
            arguments = tree_map_only(Tensor, lambda x: x.to(place), arguments)
            with _Gathering(place):
                return function(*arguments)

        return call

    stepper = model.stepper and Stepper(model.stepper.initial, there(model.stepper.step))
    return dataclasses.replace(model, logits=there(model.logits), stepper=stepper)
