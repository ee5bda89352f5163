"""Stand-ins for libraries that are not installed, since most are only used in training."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from dunnock.errors import DunnockError

_PACKAGES = {"yaml": "pyyaml", "sklearn": "scikit-learn", "PIL": "pillow", "cv2": "opencv-python"}
# These only check or tune the function that they decorate.
_DECORATORS = {"beartype", "jaxtyped", "typechecked", "override"}


class MissingLibraryError(DunnockError):
    pass


class Missing:
    """Can be named, subclassed and used in annotations. Real work with it is an error."""

    def __init__(self, name: str, error: Exception, importing: Callable[[], bool]) -> None:
        self._name, self._error, self._importing = name, error, importing

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return stand_in(f"{self._name}.{name}", self._error, self._importing)

    def __call__(self, *arguments: Any, **_: Any) -> Any:
        if self._name.rpartition(".")[2] in _DECORATORS:
            return arguments[0] if arguments else self
        if self._name.startswith("tqdm") and arguments:
            return arguments[0]
        if self._importing():
            return self
        raise self._needed()

    def __getitem__(self, _: object) -> "Missing":
        return self

    __or__ = __ror__ = __getitem__

    def __iter__(self) -> Any:
        raise self._needed()

    __len__ = __index__ = __iter__

    def __mro_entries__(self, _: object) -> tuple[type, ...]:
        def refuse(*_: object, **__: object) -> None:
            raise self._needed()

        return (type("Missing", (), {} if "Mixin" in self._name else {"__init__": refuse}),)

    def _needed(self) -> MissingLibraryError:
        if not isinstance(self._error, ModuleNotFoundError):
            return MissingLibraryError(f"The model needs {self._name}: {self._error}")
        library = (self._error.name or self._name).partition(".")[0]
        return MissingLibraryError(
            f"The model needs {self._name}, and there is no module {self._error.name}. If it is a "
            f"library, run `pip install {_PACKAGES.get(library, library)}`. If it is your own, add "
            "the folder that holds it to PYTHONPATH."
        )


def stand_in(name: str, error: Exception, importing: Callable[[], bool]) -> object:
    if name.endswith(".LightningModule"):
        return _LightningModule
    return Missing(name, error, importing)


class _Hyperparameters(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _LightningModule(torch.nn.Module):
    """As much of Lightning's class as a constructor and a forward pass use."""

    device = torch.device("cpu")
    dtype = torch.float32

    def save_hyperparameters(self, *given: Any, **_: object) -> None:
        caller = inspect.getargvalues(inspect.stack(0)[1].frame)
        values = {name: caller.locals[name] for name in caller.args[1:]}
        values |= caller.locals.get(caller.keywords or "", {})
        whole = given[0] if given and not isinstance(given[0], str) else values
        self.hparams = whole if hasattr(whole, "__getattr__") else _as_hyperparameters(whole)

    def log(self, *_: object, **__: object) -> None:
        pass

    log_dict = log


def _as_hyperparameters(values: Any) -> _Hyperparameters:
    return _Hyperparameters(values if isinstance(values, dict) else vars(values))
