"""Settings that were written down: in the checkpoint, and in the files around it and the code."""

import ast
import contextlib
import itertools
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dunnock.checkpoints import Checkpoint
from dunnock.checkpoints.literals import groups_in
from dunnock.errors import DunnockError
from dunnock.files import read_text
from dunnock.usercode.python_files import read_python
from dunnock.usercode.setting_names import is_config, role_of
from dunnock.usercode.settings.answers import Preset

_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".py")
_SUBFOLDERS = (
    "config",
    "configs",
    "conf",
    "config/model",
    "configs/model",
    "conf/model",
    "scripts",
)
_NOT_SETTINGS = re.compile(r"tokenizer|vocab|merges|token|^test_|^setup\.py|^pyproject|^package")
_LARGEST = 200_000  # bytes
_MOST_FILES = 80
_MODEL_SECTION = re.compile(r"model|arch|net", re.IGNORECASE)
# Adam's `eps` must not pass for a norm's, nor a sampler's `top_k` for a router's.
_FOREIGN_SECTION = re.compile(r"optim|sched|adam|inference|generation|sampling", re.IGNORECASE)
_UNREADABLE = (DunnockError, ValueError, SyntaxError, RecursionError)
# PyYAML takes `1e-5` for a word. OmegaConf and YAML 1.2 take it for the number that is meant.
_WITH_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$")
_DOTTED = re.compile(r"([A-Za-z_]\w*)[./]([A-Za-z_].*)")


def flattened(values: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """With the entries of its sections too. The model's own section has the last word."""
    own = _nested({key: value for key, value in values.items() if isinstance(key, str)})
    sections = {k: v for k, v in own.items() if isinstance(v, dict) and len(v) < 200 and depth < 4}
    flat: dict[str, Any] = {}
    for key in itertools.filterfalse(_FOREIGN_SECTION.search, sections):
        flat |= flattened(sections[key], depth + 1)
    flat |= own
    for key in filter(_MODEL_SECTION.search, sections):
        flat |= flattened(sections[key], depth + 1)
    return flat


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    """Loggers write a section's entries as `model.n_head` or `model/n_head`."""
    nested = {key: value for key, value in values.items() if not _DOTTED.fullmatch(key)}
    for key, value in values.items():
        if dotted := _DOTTED.fullmatch(key):
            section = nested.get(dotted[1])
            nested[dotted[1]] = (section if isinstance(section, dict) else {}) | {dotted[2]: value}
    return nested


def recorded_in(checkpoint: Checkpoint) -> dict[str, Any]:
    groups = {
        key: value
        for key, value in checkpoint.extras.items()
        if isinstance(value, dict) and (is_config(key) or key in ("meta", "metadata", "arch"))
    }
    return flattened(groups) | flattened(checkpoint.settings)


def folders_near(checkpoint: Path, code: Sequence[Path]) -> list[Path]:
    beside = Path(os.path.abspath(checkpoint)).parents[:2]
    tops = dict.fromkeys([beside[0], *code, *beside[1:]])
    return [each / sub for each in tops for sub in ("", *_SUBFOLDERS)]


def presets_near(
    checkpoint: Path, code: Sequence[Path], name: str, order: list[str]
) -> list[Preset]:
    """Nearest first. `order` names the parameters of `name`, to read the calls that build it."""
    presets = []
    for path in _files_near(checkpoint, code):
        # It may be no config at all, and a setting that is needed will be asked for.
        with contextlib.suppress(*_UNREADABLE):
            groups = _python(path, name, order) if path.suffix == ".py" else _sections(_data(path))
            presets += [Preset(path, group) for group in groups if any(map(role_of, group))]
    return presets


def unreadable_near(checkpoint: Path, code: Sequence[Path]) -> Iterator[str]:
    """A note for each config that might have held a setting which had to be assumed."""
    for path in _files_near(checkpoint, code):
        if is_config(path.stem):
            try:
                _parsed(path)
            except _UNREADABLE as error:
                cause = str(error).replace(str(path), "it")
                yield f"{path} cannot be read, so no setting was taken from it: {cause:.200}"


def _files_near(checkpoint: Path, code: Sequence[Path]) -> list[Path]:
    found, stem = [], checkpoint.stem
    for folder in folders_near(checkpoint, code):
        with contextlib.suppress(OSError):
            paths = [each for each in folder.iterdir() if each.suffix in _SUFFIXES]
            found += sorted(
                (
                    path
                    for path in paths
                    if not _NOT_SETTINGS.search(path.name)
                    and path.is_file()
                    and path.stat().st_size < _LARGEST
                ),
                key=lambda path: (not path.stem.startswith(stem), path.suffix == ".py", path),
            )
    return list(dict.fromkeys(found))[:_MOST_FILES]


def _data(path: Path) -> object:
    """Of a JSON file that is not named as a config, such as a log, only the parts that are."""
    content = _parsed(path)
    is_named = is_config(path.stem) or is_config(path.parent.name) or path.suffix != ".json"
    if is_named or not isinstance(content, dict):
        return content
    return {
        key: value
        for key, value in content.items()
        if not isinstance(value, dict) or is_config(key) or _MODEL_SECTION.search(key)
    }


def _parsed(path: Path) -> Any:
    if path.suffix == ".py":
        return ast.parse(read_python(path), path.name)
    parse = {".json": json.loads, ".toml": tomllib.loads}.get(path.suffix, _yaml)
    return parse(read_text(path))


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        pass

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _WITH_EXPONENT, list("+-0123456789"))
    try:
        # Lightning's hparams.yaml and a dumped Namespace tag their objects. The fields are enough.
        return yaml.load(re.sub(r"!!python/\S+", "", text), Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


def _sections(content: object, depth: int = 0) -> Iterator[dict[str, Any]]:
    """The whole, and each section alone, since a file may hold several sizes of model."""
    if isinstance(content, dict) and depth < 3 and len(content) < 500:
        inner = [group for each in content.values() for group in _sections(each, depth + 1)]
        whole = flattened(content)
        yield whole
        yield from (whole | group for group in inner if any(map(role_of, group)))


def _python(path: Path, name: str, order: list[str]) -> list[dict[str, Any]]:
    groups = groups_in(path)
    calls = [node for node in ast.walk(_parsed(path)) if isinstance(node, ast.Call)]
    flags = dict(filter(None, map(_flag, calls)))
    constants = flags | {key: value for group in groups for key, value in group.items()}
    built = []
    for call in calls:
        if ast.unparse(call.func).rpartition(".")[2] == name:
            pairs = [
                *zip(order, call.args, strict=False),
                *((k.arg, k.value) for k in call.keywords),
            ]
            values = {key: _value(node, constants) for key, node in pairs if key}
            built.append({key: value for key, value in values.items() if value is not ...})
    return [*built, flags, *groups]


def _flag(call: ast.Call) -> tuple[str, Any] | None:
    """An argparse option and its default."""
    if getattr(call.func, "attr", "") != "add_argument":
        return None
    names = [str(each.value) for each in call.args if isinstance(each, ast.Constant)]
    keywords = {each.arg: _value(each.value, {}) for each in call.keywords}
    default = keywords.get("default", False if keywords.get("action") == "store_true" else ...)
    if not names or default is ...:
        return None
    return str(keywords.get("dest") or max(names, key=len).lstrip("-").replace("-", "_")), default


def _value(node: ast.expr, constants: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(key) | ast.Attribute(attr=key) | ast.Subscript(slice=ast.Constant(str(key))):
            return constants.get(key, ...)
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ...
