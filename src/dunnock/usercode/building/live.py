"""A module that the caller has built."""

import copy
from typing import Any

import torch

from dunnock.errors import DunnockError
from dunnock.usercode.building.built import Built
from dunnock.usercode.building.huggingface import make_plain
from dunnock.usercode.building.weights import converted, in_float32
from dunnock.usercode.guard import user_code

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def from_live(module: torch.nn.Module) -> Built:
    """A copy, so that the caller's module keeps its mode, type and device, and may train on."""
    while isinstance(module, _WRAPPERS) or "_orig_mod" in dict(module.named_children()):
        module = module.get_submodule("module" if isinstance(module, _WRAPPERS) else "_orig_mod")
    if isinstance(module, torch.jit.ScriptModule):
        raise DunnockError("This is a TorchScript module. Pass the one that it was made from.")
    copies: dict[int, Any] = {}
    attributes = [each for part in module.modules() for each in vars(part).values()]
    for each in (*module.parameters(), *module.buffers(), *attributes):
        if isinstance(each, torch.Tensor) and id(each) not in copies:
            if each.is_meta:
                raise DunnockError("The module is on the meta device. Load its weights first.")
            tensor = converted(each)
            tensor = tensor.clone() if tensor.data_ptr() == each.data_ptr() else tensor
            is_parameter = isinstance(each, torch.nn.Parameter)
            copies[id(each)] = torch.nn.Parameter(tensor, False) if is_parameter else tensor
    with user_code("Copying the module"):
        twin = in_float32(copy.deepcopy(module, copies))
    make_plain(twin)
    return Built(twin, tokenizer=vars(module).get("tokenizer"))
