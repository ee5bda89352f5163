"""The weights of a file that `torch.jit.save` wrote. Its program is neither read nor run."""

from typing import Any

from dunnock.checkpoints.tensor import Tensor
from dunnock.checkpoints.unpickling import Builder

# These only say what type a list or a dict has.
BUILDERS: dict[str, Builder] = {
    f"torch.jit._pickle.{name}": lambda value, *_: value
    for name in (
        "build_intlist",
        "build_doublelist",
        "build_boollist",
        "build_tensorlist",
        "restore_type_tag",
    )
}


def as_checkpoint(module: Any) -> dict[str, Any]:
    """Its state dict, beside the plain attributes of its top module, which may be settings."""
    fields = module.items() if _is_scripted(module) else ()
    plain = {k: v for k, v in fields if isinstance(v, int | float | str) and k != "training"}
    return plain | {"model": _state(module)}


def _is_scripted(value: object) -> bool:
    return getattr(value, "class_name", "").startswith("__torch__")


def _state(module: Any) -> dict[str, Tensor]:
    state = {}
    for name, value in module.items() if _is_scripted(module) else ():
        if isinstance(value, Tensor):
            state[name] = value
        else:
            state |= {f"{name}.{key}": each for key, each in _state(value).items()}
    return state
