"""The names that projects give their tokenizers' files, and the folders that they keep them in."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from dunnock.text.tables import MAPPING_NAMES, plain_name

USUAL_NAMES = ("tokenizer.json", "tokenizer.model", "tokenizer.bin", "tokenizer.pkl", "meta.pkl")

_DATA = r"\.(json|pkl|pickle|pt|pth)"
# Likeliest first. They are matched in lower case, without underscores.
_NAMES = [
    re.compile(pattern)
    for pattern in (
        r"(?!.*(config|tokens|tokeni[sz]ed)).*(tok|bpe).*" + _DATA,
        r".*\.model",
        rf".*(vocab|{MAPPING_NAMES}).*{_DATA}|encoder\.json",
        r"(.*(chars|characters|charset|alphabet|mappings?)|words|tokens)\.(json|pkl|pickle)",
        r"(.*meta|metadata|config)\.(json|pkl|pickle)",
        r"(.*vocab(ulary)?|tokens|chars)\.txt",
        r"input\.txt",
        r"[^.]*tokeni[sz]er",
    )
]
# Not every name with such a word in it: a folder above a checkpoint also holds other projects.
_FOLDERS = re.compile(
    r"([a-z]*(tokeni[sz]er|vocab)s?|tok|bpe|spm)(files|data|models?|bpe|v?\d+k?)?"
    r"|data(sets?)?|assets|artifacts|(pre)?processed"
)
_LARGEST_BYTES = 1 << 25  # what is larger is training data
_MOST_FOLDERS = 50
_PLAINLY_NAMED = re.compile(r"(?!.*(config|tokens|tokeni[sz]ed)).*(tok|bpe|vocab).*|.*\.model")
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py", "requirements.txt", "README.md")
_NOT_THE_MODELS = re.compile(r"tests?|fixtures|docs?|v?env|nodemodules|sitepackages|pycache|wandb")
_LEVELS = 3  # from the code up to its project's top, and from there down
_MOST_PROJECT_FOLDERS = 200
_PAIRS = (("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"))


def tokenizer_files(folder: Path) -> list[Path]:
    """The files of this folder that may be tokenizers, likeliest first."""
    names = _listing(folder)
    plain = {name: plain_name(name) for name in names}
    others = [name for pattern in _NAMES for name in names if pattern.fullmatch(plain[name])]
    paths = [folder / name for name in dict.fromkeys([*USUAL_NAMES, *others]) if name in plain]
    return [
        path
        for path in paths
        if os.path.isfile(path)
        and (path.name in USUAL_NAMES or path.stat().st_size <= _LARGEST_BYTES)
    ]


def tokenizer_folders(folder: Path) -> Iterator[Path]:
    """The folder, those in it that are named as `tokenizer` or `data` are, and those in them."""
    yield folder
    if _is_no_projects(folder):
        return
    for name in _listing(folder):
        if _FOLDERS.fullmatch(plain_name(name)) and os.path.isdir(inner := folder / name):
            yield inner
            deeper = [inner / each for each in _listing(inner) if "." not in each]
            yield from filter(os.path.isdir, deeper[:_MOST_FOLDERS])


def is_plainly_named(path: Path) -> bool:
    """Unlike a `meta.json` or an `input.txt`, which may be anything."""
    return bool(_PLAINLY_NAMED.fullmatch(plain_name(path.name)))


def project_of(code_folder: Path) -> Path:
    """The top of the project that this code is part of."""
    for folder in (code_folder, *code_folder.parents[:_LEVELS]):
        if _is_no_projects(folder):
            break
        if folder == Path.cwd() or any(os.path.exists(folder / each) for each in _PROJECT_MARKS):
            return folder
    return code_folder


def files_anywhere_in(project: Path) -> Iterator[Path]:
    """Its plainly named tokenizers, the shallowest first."""
    folders = [] if _is_no_projects(project) else [project]
    for folder in itertools.islice(folders, _MOST_PROJECT_FOLDERS):  # the list grows meanwhile
        yield from filter(is_plainly_named, tokenizer_files(folder))
        if len(folder.parts) - len(project.parts) < _LEVELS:
            names = [n for n in _listing(folder) if not _NOT_THE_MODELS.fullmatch(plain_name(n))]
            inner = filter(os.path.isdir, (folder / name for name in names))
            # A repository inside it is another project.
            folders += [each for each in inner if not os.path.exists(each / ".git")]


def _is_no_projects(folder: Path) -> bool:
    return folder in (folder.parent, Path(os.path.expanduser("~")))


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


def merges_of(vocabulary: Path) -> Path | None:
    return _partner(vocabulary, _PAIRS)


def vocabulary_of(merges: Path) -> Path | None:
    return _partner(merges, tuple((second, first) for first, second in _PAIRS))


def _partner(path: Path, endings: tuple[tuple[str, str], ...]) -> Path | None:
    """The two files of a BPE may share a prefix, as in `tiny-vocab.json`."""
    for own, other in endings:
        partner = path.with_name(path.name.removesuffix(own) + other)
        if path.name.endswith(own) and os.path.isfile(partner):
            return partner
    return None
