"""A pickle reader that imports nothing and calls nothing that the file names.

Every name resolves to something defined here: a builder of plain data, or an inert stand-in for a
class. Instances of stand-ins become dictionaries of their fields.
"""

import _compat_pickle
import io
import pickle
import posixpath
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dunnock.checkpoints.pickle_limits import next_pickle
from dunnock.errors import DunnockError

Builder = Callable[..., object]

# Of the result, with each shared part counted wherever it occurs, as all that walks it will.
_MOST_ITEMS = 1 << 24
_MOST_NESTING = 200
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_CONTAINERS = (list, tuple, set, frozenset, dict)
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"  # torch.compile's wrapper of a module


class Fields(dict[Any, Any]):
    """An object of a class that was not imported."""

    class_name = ""


class _StandIn(Fields):
    """Takes whatever a pickle gives an instance: arguments, state, items."""

    arguments: tuple[object, ...] = ()
    state: object = None

    def __new__(cls, *arguments: object, **_: object) -> "_StandIn":
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __init__(self, *_: object, **__: object) -> None:
        self.elements: list[object] = []

    def __setstate__(self, state: object) -> None:
        self.state = state

    def extend(self, elements: list[object]) -> None:
        self.__dict__.setdefault("elements", []).extend(elements)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)  # an enum may be a key


class _Array:
    """A NumPy array, which a pickle makes empty and then fills."""

    value: object = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, fortran, content = state
        self.value = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: Any, dtype: _StandIn, shape: tuple[int, ...], order: Any) -> object:
    if not isinstance(content, bytes | bytearray):
        return content  # Python objects, as a list
    code, state = str(dtype.arguments[0]), dtype.state
    byte_order: Any = state[1] if isinstance(state, tuple) else "="
    if code[0] not in "biufcU":
        return None
    array = np.frombuffer(content, np.dtype(code).newbyteorder(byte_order))
    # An empty array may claim any number of rows.
    return array.reshape(shape, order=order).tolist() if array.size else []


class _Mapping(dict[Any, Any]):
    """Unlike a bare dict it takes attributes, which a state dict has."""

    def __setstate__(self, state: object) -> None:
        pass


class _Elements(list[object]):
    """Stands for a tuple that a call gives, whose hash `pickle_limits` could not foresee."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


def no_tuple(value: object) -> object:
    return _Elements(value) if isinstance(value, tuple) else value


def _stand_in(name: object) -> type[_StandIn]:
    if not isinstance(name, str):
        raise TypeError("a name is not text")
    return type("StandIn", (_StandIn,), {"class_name": name})


def _same(value: object = ()) -> object:
    return value


def _elements(values: object = ()) -> tuple[object, ...]:
    return tuple(values) if isinstance(values, list | tuple) else ()


_PLAIN: dict[str, Builder] = {
    **dict.fromkeys(("collections.OrderedDict", "collections.Counter", "builtins.dict"), _Mapping),
    **dict.fromkeys(
        ("builtins.set", "builtins.frozenset", "builtins.tuple", "builtins.list"), _elements
    ),
    **dict.fromkeys(("builtins.int", "builtins.float", "builtins.str", "builtins.bool"), _same),
    **dict.fromkeys(("builtins.bytes", "builtins.bytearray"), lambda value=b"": value),
    # How nested classes, methods and PyTorch's own functions are named.
    "builtins.getattr": lambda _, name: _stand_in(name),
    "collections.defaultdict": lambda *_: _Mapping(),
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # bytes, in protocol 2
    "copyreg._reconstructor": lambda cls, *_: cls(),
    "numpy.multiarray.scalar": lambda dtype, content: _from_buffer(content, dtype, (), "C"),
    "numpy.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.numeric._frombuffer": _from_buffer,
}
_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePath", "PurePosixPath", "PureWindowsPath")
# Names that make data, though they look like functions or belong to Python itself.
_DATA = {
    *("argparse.Namespace", "types.SimpleNamespace", "collections.deque", "functools.partial"),
    *("builtins.object", "builtins.complex", "builtins.range", "builtins.slice", "random.Random"),
    *("datetime.date", "datetime.datetime", "datetime.timedelta", "datetime.timezone"),
    *("decimal.Decimal", "fractions.Fraction", "uuid.UUID", "typing.Any", "numpy.dtype"),
    *("builtins.type", "contextlib.nullcontext", "datetime.time", "logging.getLogger"),
    *("re._compile", "regex._regex.compile"),
}


class Unpickler(pickle.Unpickler):
    """`builders` adds to the names that are known."""

    def __init__(self, file: BinaryIO, path: Path, builders: Mapping[str, Builder]) -> None:
        self._file, self._path = file, path
        self._builders = {**_PLAIN, **builders}

    def find_class(self, module: str, name: str) -> Any:
        # Protocol 2, which torch.save uses, writes Python 2's names.
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        module = _compat_pickle.IMPORT_MAPPING.get(module, module)
        module = module.replace("numpy._core.", "numpy.").replace("numpy.core.", "numpy.")
        full_name, package = f"{module}.{name}", module.partition(".")[0]
        builder = self._builders.get(full_name)
        if package == "pathlib" and name in _PATHS:
            builder = posixpath.join
        if builder:
            # A fresh function, as a pickle can set attributes on whatever it is given.
            return _named(full_name, lambda *arguments: no_tuple(builder(*arguments)))
        is_data = full_name in _DATA or self.is_data(module, name)
        if not is_data and package in sys.stdlib_module_names and package != "__main__":
            raise self._refusal(full_name)
        if is_data or name.rpartition(".")[2].lstrip("_")[:1].isupper():
            return _stand_in(full_name)

        def refuse(*_: object) -> None:
            raise self._refusal(full_name)

        # A config may hold its activation function. That is only a name, until it is called.
        return _named(full_name, refuse)

    def is_data(self, module: str, name: str) -> bool:
        """Whether calling this name only builds an object that can be skipped."""
        return module.startswith("numpy.random")

    def _refusal(self, name: str) -> DunnockError:
        return DunnockError(
            f"{self._path} names the function {name[:80]!r}, which loading it in Python would run. "
            "Dunnock runs no code from a file. If you trust this one, save it again with only its "
            "tensors and plain settings."
        )

    def read(self) -> Any:
        try:
            # From a stream that it can peek into, the reader takes many opcodes at once.
            stream = io.BufferedReader(io.BytesIO(next_pickle(self._file)))
            super().__init__(stream, encoding="latin-1")
            return _Plain().of(self.load())
        except DunnockError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            cut = isinstance(error, EOFError) or "truncated" in str(error)
            raise DunnockError(
                f"{self._path} is cut short: if it is still being written, wait; otherwise copy "
                "it again."
                if cut
                else f"{self._path} is damaged, or is not a pickle ({error!r:.100}). Copy it again."
            ) from error


def _named(name: str, function: Builder) -> Builder:
    function.__dict__["class_name"] = name
    return function


class _Plain:
    """Shared parts stay shared. A part's link to what holds it becomes None, so nothing loops."""

    def __init__(self) -> None:
        # By id: the part, so that nothing else takes that id; its result; its items; its depth.
        self._done: dict[int, tuple[object, object, int, int]] = {}
        self._items = 0  # so far
        self._depth = 0  # of the deepest part yet, in the container in hand

    def of(self, value: Any) -> Any:
        if not isinstance(value, _CONTAINERS):
            if isinstance(value, _Array):
                return self.of(value.value)
            return getattr(value, "class_name", None) if callable(value) else value
        before, beside = self._items, self._depth
        if id(value) not in self._done:
            self._done[id(value)] = value, None, 0, 0
            self._depth = 0
            result = self._container(value)
            self._done[id(value)] = value, result, self._items - before, self._depth + 1
        _, result, items, depth = self._done[id(value)]
        self._items, self._depth = before + items, max(beside, depth)
        if self._items > _MOST_ITEMS or depth > _MOST_NESTING:
            raise ValueError(f"it is past {_MOST_ITEMS:,} items, or {_MOST_NESTING} levels")
        return result

    def _container(self, value: Any) -> Any:
        if not isinstance(value, dict):
            self._items += len(value)
            return [each if type(each) in _SCALARS else self.of(each) for each in value]
        items = dict(value)
        result: dict[Any, Any] = {}
        if isinstance(value, _StandIn):
            if value.class_name == _COMPILED and value.arguments:
                return self.of(value.arguments[0])
            states = value.state if isinstance(value.state, tuple) else (value.state,)  # with slots
            fields = [state for state in states if isinstance(state, dict)]
            if not fields and not items:
                # An enum, a device or a named tuple, say, which is no more than what it was given.
                content = getattr(value, "elements", None) or value.arguments or states
                return self.of(content[0] if len(content) == 1 else content)
            for state in fields:
                items |= state
            if value.class_name.startswith("omegaconf."):  # each node wraps its value
                return self.of(items.get("_content", items.get("_val")))
            result = Fields()
            result.class_name = value.class_name
        self._items += len(items)
        for key, each in items.items():
            result[key] = each if type(each) in _SCALARS else self.of(each)
        return result
