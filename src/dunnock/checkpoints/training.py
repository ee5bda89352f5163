"""What training scripts save: weights, settings, step and loss, under the names in common use."""

import os
import re
from pathlib import Path
from typing import Any

from dunnock.checkpoints.checkpoint import Checkpoint
from dunnock.checkpoints.pytorch import read_pickled
from dunnock.checkpoints.tensor import Tensor
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.dtypes import to_float32
from dunnock.errors import DunnockError, listed
from dunnock.files import read_json
from dunnock.notices import notice

_WEIGHTS = ("model", "model_state_dict", "state_dict", "model_state", "net", "weights")
# Earlier ones win: nanoGPT's `config` holds the script's flags, which a resumed run overrules.
_SETTINGS = ("model_args", "model_config", "config", "cfg", "args", "hyper_parameters", "hparams")
_STEPS = ("iter_num", "step", "global_step", "iter", "iteration")
_LOSSES = ("val_loss", "best_val_loss", "best_loss", "loss", "val_bpb")
_NANOCHAT_WEIGHTS = re.compile(r"model_(\d+)\.pt")


class NoWeightsError(DunnockError):
    """The file is sound, and `content` is what it holds instead."""

    def __init__(self, path: Path, content: object) -> None:
        held = listed(content) if isinstance(content, dict) else f"a {type(content).__name__}"
        message = (
            f"{path} holds no state dict, only {held or 'nothing'}. Name the file that "
            "torch.save(model.state_dict(), ...) wrote."
        )
        if any(str(name).endswith(".weight") for each in _likely_states(content) for name in each):
            message = (
                f"{path} holds weights that are not plain tensors: they may be sharded, quantised "
                "or on the meta device. Save the model's full state dict, in floats."
            )
        super().__init__(message)
        self.path, self.content = path, content


def read_training_checkpoint(file: WeightFile) -> Checkpoint:
    content = read_pickled(file)
    tensors = tensors_in(content, file.path)
    kind, record = "pytorch", content
    if is_nanochat(path := _unlinked(file.path)):
        kind, record = "nanochat", _nanochat_meta(path)
    settings: dict[str, Any] = {}
    if (beside := path.with_name("config.json")).is_file():
        settings |= read_json(beside)
        if settings.keys() >= {"model_type", "transformers_version"}:
            return Checkpoint(file.path, "huggingface", tensors, settings)
    for key, value in record.items() if kind == "pytorch" else ():
        if isinstance(key, str) and isinstance(value, int | float | str):
            settings[key] = value
    # Lightning records the arguments of a wrapper, and the model's config is often one of them.
    for group in (*_groups(record.get("hyper_parameters")), *_groups(record)):
        settings |= {name: value for name, value in group.items() if isinstance(name, str)}
    step_number, loss = _number(record, _STEPS), _number(record, _LOSSES)
    whole_step = None if step_number is None or step_number % 1 else int(step_number)
    # A loss function, say, is a module too.
    modules = (m for m in (content, *content.values()) if _is_module(m) and _as_state(m) == tensors)
    return Checkpoint(
        file.path,
        kind,
        tensors,
        settings,
        step=whole_step,
        loss=loss,
        extras={k: v for k, v in record.items() if isinstance(k, str) and not _has_tensor(v)},
        module_class=getattr(next(modules, None), "class_name", None),
    )


def _groups(record: object) -> list[dict[Any, Any]]:
    """Its groups of settings, the weakest first."""
    entries = map(record.get, reversed(_SETTINGS)) if isinstance(record, dict) else ()
    return [each for each in entries if isinstance(each, dict)]


def _has_tensor(value: object, depth: int = 0) -> bool:
    """True of whatever is nested too deeply to tell, as an object that holds itself is."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return depth > 6 or any(_has_tensor(part, depth + 1) for part in parts)
    return isinstance(value, Tensor)


def _is_module(value: object) -> bool:
    parts = ("_parameters", "_buffers", "_modules")
    return isinstance(value, dict) and all(isinstance(value.get(part), dict) for part in parts)


def _unlinked(path: Path) -> Path:
    """A link such as `latest.pt` has its companions beside its target."""
    return path.resolve() if path.is_symlink() and path.resolve().suffix else path


def is_nanochat(path: Path) -> bool:
    if not (step := _NANOCHAT_WEIGHTS.fullmatch(path.name)):
        return False
    in_stage = Path(os.path.abspath(path)).parent.parent.name.endswith("_checkpoints")
    return in_stage or path.with_name(f"meta_{step[1]}.json").exists()


def _nanochat_meta(path: Path) -> dict[str, Any]:
    step = path.stem.removeprefix("model_")
    if (meta := path.with_name(f"meta_{step}.json")).exists():
        return {"step": int(step)} | read_json(meta)
    if any(path.parent.glob("meta_*.json")):
        raise DunnockError(
            f"{meta} is missing. If training is still writing this step, wait, or take an earlier "
            "one with --step; otherwise copy another step's meta file to that name."
        )
    notice(f"{meta} is missing, so the model's settings are not recorded.")
    return {"step": int(step)}


def tensors_in(content: Any, path: Path) -> dict[str, Tensor]:
    """The state dict: the content itself, or the one of its entries that is the model's."""
    entries = content if isinstance(content, dict) else {}
    if whole := _as_state(entries):
        return whole
    states = {key: state for key, value in entries.items() if (state := _as_state(value))}
    for key in _WEIGHTS:
        if key in states:
            return states[key]
    if len(states) == 1:
        return next(iter(states.values()))
    if states:
        raise DunnockError(
            f"{path} holds several sets of weights ({listed(states)}). Save the one to run under "
            "the key 'model'."
        )
    # A script may add its step or its config to the state dict itself.
    for mixed in _likely_states(entries):
        loose = {k: v for k, v in mixed.items() if isinstance(k, str) and isinstance(v, Tensor)}
        if any("." in name for name in loose):
            return loose
    raise NoWeightsError(path, content)


def _likely_states(content: object) -> list[dict[Any, Any]]:
    places = (*map(content.get, _WEIGHTS), content) if isinstance(content, dict) else ()
    return [each for each in places if isinstance(each, dict)]


def _as_state(value: Any, depth: int = 0) -> dict[str, Tensor]:
    if not isinstance(value, dict) or depth > 32:
        return {}
    if not _is_module(value):
        # Modules may keep state of their own beside their tensors.
        tensors = {
            key: each for key, each in value.items() if not str(key).endswith("_extra_state")
        }
        sound = all(isinstance(k, str) and isinstance(v, Tensor) for k, v in tensors.items())
        return tensors if sound else {}
    # A whole module, as `torch.save(model)` writes it.
    unsaved = value.get("_non_persistent_buffers_set")
    unsaved = unsaved if isinstance(unsaved, list) else []
    own = value["_parameters"] | value["_buffers"]
    state = {k: v for k, v in own.items() if isinstance(v, Tensor) and k not in unsaved}
    for name, child in value["_modules"].items():
        state |= {f"{name}.{key}": each for key, each in _as_state(child, depth + 1).items()}
    return state


def _number(record: dict[Any, Any], keys: tuple[str, ...]) -> float | None:
    for value in map(record.get, keys):
        if isinstance(value, Tensor) and value.size == 1:
            return float(to_float32(value.read()).item())
        if isinstance(value, int | float) and abs(value) < 1e18:
            return float(value)
    return None
