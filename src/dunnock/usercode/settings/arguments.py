"""Calling a constructor: its plain arguments, and its config object of whatever kind."""

import argparse
import ast
import contextlib
import dataclasses
import inspect
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from dunnock.usercode.importing.asking import REQUIRED
from dunnock.usercode.importing.project import Project
from dunnock.usercode.setting_names import is_config, is_for_training, role_of
from dunnock.usercode.settings.answers import Answers, Origin
from dunnock.usercode.settings.config_reads import config_reads
from dunnock.usercode.settings.saved_objects import class_named_by, rebuilt

_SECTIONS = re.compile(r"model|arch|architecture|network|train|training|data|dataset|attention|moe")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_PLAIN = (bool, int, float, str, list, tuple, type(None))


def parameters_of(function: Any) -> list[inspect.Parameter]:
    """For a class that passes `**kwargs` on to a base of the user's, the base's too."""
    found = list(inspect.signature(function).parameters.values())
    if isinstance(function, type) and any(each.kind is each.VAR_KEYWORD for each in found):
        base = function.__mro__[1]
        if base.__module__ == function.__module__:
            names = {each.name for each in found}
            found += [each for each in parameters_of(base) if each.name not in names]
    return [each for each in found if each.kind not in _VARIADIC]


class Bag(dict[str, Any]):
    """A config with no class. It takes keys and attributes alike, and asks for what it lacks."""

    _supplier: "Supplier"
    _defaults: Mapping[str, Any]

    def __init__(self, supplier: "Supplier", defaults: Mapping[str, Any]) -> None:
        vars(self).update(_supplier=supplier, _defaults=defaults)  # attributes, and not keys

    def __missing__(self, name: str) -> Any:
        supplier, defaults = self._supplier, self._defaults
        known = supplier.answers.known(name)
        section = known.value if known else defaults.get(name, _SECTIONS.fullmatch(name) and {})
        if isinstance(section, dict) and all(isinstance(key, str) for key in section):
            self[name] = supplier.bag(section, ())
        else:
            self[name] = supplier.answers.ask(name, defaults.get(name, REQUIRED))
        return self[name]

    def __contains__(self, name: object) -> bool:
        is_known = isinstance(name, str) and self._supplier.answers.known(name) is not None
        return super().__contains__(name) or name in self._defaults or is_known

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else self._supplier.answers.ask(name, default)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        optional = self._supplier.optional
        if name in optional and name not in self:
            if optional[name] is REQUIRED:
                raise AttributeError(name)
            return self.get(name, optional[name])
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __deepcopy__(self, _: object) -> "Bag":
        twin = Bag(self._supplier, self._defaults)
        twin.update(self)
        return twin

    def __bool__(self) -> bool:
        return True

    copy = __copy__ = lambda self: self.__deepcopy__(None)


class Supplier:
    """Calls a class or function of the user's, with an answer for each argument."""

    def __init__(
        self, project: Project, answers: Answers, trees: list[ast.stmt], words: set[str]
    ) -> None:
        """`trees` are the statements behind the model, and `words` the names that they read."""
        self.answers, self._project, self._words = answers, project, words
        self.read, self._reads_by_key, self.optional = config_reads(trees)

    def call(self, function: Callable[..., Any], fixed: Mapping[str, object] = {}) -> Any:
        parameters = parameters_of(function)
        values = {
            each.name: fixed[each.name] if each.name in fixed else self._argument(function, each)
            for each in parameters
        }
        kinds = {each.kind for each in inspect.signature(function).parameters.values()}
        if inspect.Parameter.VAR_KEYWORD in kinds:
            values = self._written(self._words - values.keys()) | values
            for each in self._passed_on(function):
                if each.name not in values:
                    values[each.name] = self.answers.ask(each.name, _default(each))
        first = [values.pop(each.name) for each in parameters if each.kind is each.POSITIONAL_ONLY]
        return function(*first, **{k: v for k, v in values.items() if v is not REQUIRED})

    def _passed_on(self, function: Any) -> Iterator[inspect.Parameter]:
        """What is left to `**sizes`, where it calls a class of the project's as `GPT(**sizes)`."""
        parameters = inspect.signature(function).parameters.values()
        rest = next(each.name for each in parameters if each.kind is each.VAR_KEYWORD)
        classes = {kind.__name__: kind for kind in self._classes()}
        tree = self._project.tree_of(function)
        for node in ast.walk(tree) if tree else ():
            if not isinstance(node, ast.Call):
                continue
            kind = classes.get(ast.unparse(node.func).rpartition(".")[2])
            if kind and f"**{rest}" in map(ast.unparse, node.keywords):
                given = {each.arg for each in node.keywords}
                for each in parameters_of(kind)[len(node.args) :]:
                    is_plain = isinstance(each.default, _PLAIN) or each.default is each.empty
                    if is_plain and each.name not in given:
                        yield each

    def from_config(self, kind: Any) -> Any:
        """The dict is filled beforehand, since it is often spread with `**`."""
        first = parameters_of(kind.from_config)[0]
        if self._config_class(kind.from_config, first, by_fields=False):
            return self.call(kind.from_config)
        parameters = parameters_of(kind)
        configs = [each for each in parameters if self._is_config(each, parameters)]
        config_class = self._config_class(kind, configs[0]) if configs else None
        parameters = parameters_of(config_class) if config_class else parameters
        bag = self.bag({}, self._words if configs and not config_class else ())
        for each in parameters:
            if each not in configs and isinstance(_default(each), (*_PLAIN, type(REQUIRED))):
                needed = _default(each) is REQUIRED or role_of(each.name)
                if needed or self.answers.known(each.name) or each.name in self.answers.solved:
                    bag[each.name] = self.answers.ask(each.name, _default(each))
                else:  # from_config may have a default of its own, so this one is only noted
                    self.answers.ask(each.name, _default(each))
        return self.call(kind.from_config, {first.name: bag})

    def bag(self, defaults: Mapping[str, Any], filled: Iterable[str]) -> Bag:
        bag = Bag(self, defaults)
        bag.update(self._written(filled))
        for name, value in defaults.items():
            if not isinstance(value, dict):
                bag[name] = self.answers.ask(name, value) if name in self._words else value
        return bag

    def _written(self, names: Iterable[str]) -> dict[str, Any]:
        """Those that something records under just that name, or that are surely settings."""
        known = {name: self.answers.known(name) for name in sorted(names)}
        return {
            name: self.answers.ask(name)
            for name, answer in known.items()
            if (answer and answer.key == name and not isinstance(answer.value, dict))
            or (role_of(name) and name in self.read and name not in self.optional)
        }

    def _argument(self, function: Any, parameter: inspect.Parameter) -> Any:
        """`REQUIRED` leaves the argument to its default."""
        name, default = parameter.name, _default(parameter)
        if self._is_config(parameter, parameters_of(function)):
            return self._config(function, parameter)
        if (known := self.answers.known(name)) and class_named_by(known.value):
            value = rebuilt(known.value, self._classes(), self.answers.evidence.objects)
            if value is not known.value:
                self.answers.ask(name)
                return value
            if is_for_training(name) and parameter.default is not parameter.empty:
                return REQUIRED
        if name == "tokenizer" and default is REQUIRED:
            return _Sized(self.answers.ask("vocab_size"))
        if name == "dtype" and default is REQUIRED:
            return torch.float32
        if default is REQUIRED and isinstance(kind := self._annotated(parameter), type):
            return self.call(kind)
        if parameter.default is not parameter.empty and default is REQUIRED:  # from a factory
            return self.answers.ask(name) if self.answers.known(name) else REQUIRED
        is_read = name in self._words or not is_config(getattr(function, "__name__", ""))
        if default is not REQUIRED and not is_read and not self.answers.known(name):
            return REQUIRED
        return self.answers.ask(name, default)

    def _is_config(self, parameter: inspect.Parameter, all_of: list[inspect.Parameter]) -> bool:
        default, annotated = _default(parameter), self._annotated(parameter)
        if annotated or dataclasses.is_dataclass(default) or isinstance(default, _NAMESPACES):
            return not (isinstance(annotated, type) and issubclass(annotated, torch.nn.Module))
        if role_of(parameter.name) or isinstance(default, bool | int | float | str | list | tuple):
            return False
        if default is REQUIRED and parameter.default is parameter.empty:
            alone = sum(each.default is each.empty for each in all_of) == 1
            return is_config(parameter.name) or (alone and len(parameter.name) == 1)
        if default is None:  # beside plain sizes, it is an extra that is usually left out
            return is_config(parameter.name) and not any(role_of(each.name) for each in all_of)
        return is_config(parameter.name) or (isinstance(default, dict) and len(all_of) == 1)

    def _annotated(self, parameter: inspect.Parameter) -> type | None:
        """The project's own config or module class that the annotation names, if any."""
        annotation = parameter.annotation
        text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        named = (kind for kind in self._classes() if kind.__name__ in re.findall(r"\w+", text))
        return next((k for k in named if _is_record(k) or issubclass(k, torch.nn.Module)), None)

    def _classes(self) -> list[type]:
        modules = self._project.modules
        members = (each for module in modules.values() for each in vars(module).values())
        own = (each for each in members if isinstance(each, type) and each.__module__ in modules)
        return list(dict.fromkeys(own))

    def _config_class(
        self, function: Any, parameter: inspect.Parameter, *, by_fields: bool = True
    ) -> type | None:
        default = _default(parameter)
        if kind := self._annotated(parameter):
            return kind
        if (kind := default if isinstance(default, type) else type(default)) in self._classes():
            return kind
        if not by_fields or isinstance(default, (dict, *_NAMESPACES)):
            return None
        if isinstance(kind := getattr(function, "config_class", None), type):
            return kind

        def coverage(kind: type) -> int:
            tree = self._project.tree_of(kind)
            nodes = list(ast.walk(tree)) if tree else []
            names = {getattr(n, "id", getattr(n, "attr", getattr(n, "arg", ""))) for n in nodes}
            return len(self.read & (names | set(dir(kind))))

        best = max(filter(_is_record, self._classes()), key=coverage, default=None)
        by_key = self._reads_by_key and not hasattr(best, "__getitem__")
        return best if best and 2 * coverage(best) > len(self.read) and not by_key else None

    def _config(self, function: Any, parameter: inspect.Parameter) -> Any:
        default = _default(parameter)
        if not (kind := self._config_class(function, parameter)):
            fields = vars(default) if isinstance(default, _NAMESPACES) else default
            return self.bag(fields if isinstance(fields, dict) else {}, self.read)
        chosen = {}
        if isinstance(default, kind):  # such as `config=Config(n_head=4)`
            for each in parameters_of(kind):
                value = getattr(default, each.name, None)
                if _default(each) is not None and isinstance(value, int | float | str):
                    chosen[each.name] = self.answers.ask(each.name, value)
        config = self.call(kind, chosen)
        # Scripts also set attributes afterwards, some of which the class never declares.
        for name in sorted(self.read - {each.name for each in parameters_of(kind)}):
            value = getattr(config, name, REQUIRED)
            if value is REQUIRED and (name in self.optional or not role_of(name)):
                if (answer := self.answers.known(name)) is None or answer.key != name:
                    continue
            elif value is not REQUIRED and not isinstance(value, _PLAIN):
                continue
            earlier = self.answers.log.get(name)
            is_literal = value is REQUIRED or (earlier and earlier.origin is not Origin.DERIVED)
            is_literal = is_literal or any(name in vars(each) for each in kind.__mro__[:-1])
            with contextlib.suppress(AttributeError):
                if not isinstance(getattr(kind, name, None), property):
                    origin = Origin.DEFAULT if is_literal else Origin.DERIVED
                    if not earlier or earlier.origin is not Origin.GUESS:
                        value = self.answers.ask(name, value, origin)
                    object.__setattr__(config, name, value)
        return config


class _Sized:
    """Stands for a tokenizer, of which a constructor wants only the size."""

    def __init__(self, size: int) -> None:
        self.vocab_size = self.n_vocab = size

    def __len__(self) -> int:
        return self.vocab_size

    get_vocab_size = __len__


def _default(parameter: inspect.Parameter) -> Any:
    from_factory = repr(parameter.default) == "<factory>"
    return REQUIRED if parameter.default is parameter.empty or from_factory else parameter.default


def _is_record(kind: type) -> bool:
    is_module = issubclass(kind, torch.nn.Module)
    return not is_module and (dataclasses.is_dataclass(kind) or is_config(kind.__name__))
