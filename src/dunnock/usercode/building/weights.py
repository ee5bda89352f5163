"""A checkpoint's tensors into a module."""

from typing import Any

import numpy as np
import torch

from dunnock.checkpoints import Checkpoint, Tensor
from dunnock.dtypes import BFLOAT16, name_of, to_float32
from dunnock.errors import DunnockError, listed
from dunnock.notices import Progress
from dunnock.usercode.settings.shapes import Fit, compare


def load_weights(module: torch.nn.Module, checkpoint: Checkpoint, fit: Fit) -> list[str]:
    """Returns what the user should know."""
    state = module.state_dict(keep_vars=True)
    first_names: dict[int, str] = {}
    notes = []
    with torch.no_grad(), Progress("Reading the weights", len(fit.names)) as progress:
        for done, (name, stored) in enumerate(fit.names.items()):
            value, target = _read(stored, checkpoint.tensors[stored]), state[name]
            first = first_names.setdefault(id(target), name)
            if first != name and not torch.equal(value, target):
                holder, _, leaf = name.rpartition(".")
                setattr(module.get_submodule(holder), leaf, torch.nn.Parameter(value))
                notes.append(f"The code ties {name} to {first}. They differ, so they were untied.")
            elif torch.nn.parameter.is_lazy(target):
                target.materialize(value.shape)
                target.copy_(value)
            else:
                target.data = value.to(_running_type(target))
            progress.reach(done)
    if fit.spare:
        notes.append(f"The module has no place for {listed(fit.spare, 4)}, so they were left out.")
    if fit.unsaved:
        notes.append(f"The checkpoint lacks {listed(fit.unsaved, 4)}, so the code's own are used.")
    return notes


def holds_other_weights(module: torch.nn.Module, checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has the module's matrices by name and shape, but none by value."""
    fit = compare(module, {name: each.shape for name, each in checkpoint.tensors.items()})
    state = module.state_dict()
    matrices = {name: stored for name, stored in fit.names.items() if state[name].dim() == 2}

    def is_loaded(name: str, stored: str) -> bool:
        value = _read(stored, checkpoint.tensors[stored]).float()
        return torch.allclose(converted(state[name]).float(), value, rtol=1e-2, atol=1e-4)

    return fit.fits and bool(matrices) and not any(map(is_loaded, matrices, matrices.values()))


def _read(name: str, tensor: Tensor) -> torch.Tensor:
    array: Any = tensor.read()
    if array.dtype.names and array.dtype != BFLOAT16:
        raise DunnockError(
            f"{name} is stored as {name_of(array.dtype)}, which cannot be loaded. Save it as "
            "float32, float16 or bfloat16."
        )
    if array.dtype == BFLOAT16 or array.dtype.kind == "f":
        array = to_float32(array)
    if tensor.ternary_scale is not None:
        array = array * np.float32(tensor.ternary_scale)
    return torch.from_numpy(np.require(array, requirements=["C", "W", "A"]))


def in_float32(module: torch.nn.Module) -> torch.nn.Module:
    """For inference on the CPU. Unlike `float`, this reaches tensors that are plain attributes."""
    for part in module.modules():
        vars(part).pop("_compiled_call_impl", None)  # left by its `compile` method
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                vars(part)[name] = converted(value)
            elif isinstance(value, torch.device):
                vars(part)[name] = torch.device("cpu")
    module.float().cpu().requires_grad_(False)
    try:
        module.eval()
    except TypeError:  # its own `train` is the training loop
        for part in module.modules():
            part.training = False
    return module


def converted(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", _running_type(tensor))


def _running_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype
