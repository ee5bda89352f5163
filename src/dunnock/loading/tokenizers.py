"""Finding a checkpoint's tokenizer, and checking that it fits."""

import contextlib
import glob
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from dunnock.checkpoints.discovery import nanochat_base, nearby_folders
from dunnock.errors import DunnockError, listed
from dunnock.families.family import Tokenizers
from dunnock.text import Tokenizer, open_tokenizer, read_tokenizer
from dunnock.text.opening import GPT2, NoVocabularyError, tokenizers_inside
from dunnock.text.places import (
    USUAL_NAMES,
    files_anywhere_in,
    is_plainly_named,
    project_of,
    tokenizer_files,
    tokenizer_folders,
)

ANY_PROJECT = Tokenizers(or_gpt2=True)
"""For a user's own architecture: no place of its own, so every usual one."""

_GPT2_SIZE = 50257
_BYTES = 256
_CACHED = "tokenizer/tokenizer.pkl"
_ADAPTER = """
If only your code can read {path}, save this as adapter.py, complete it, and pass \
--code adapter.py:load. Dunnock loads the weights.

    def load():
        model = ...  # as your script builds it
        tokenizer = ...  # any object with encode and decode, made from {path.name}
        return model, tokenizer"""


def choose_tokenizer(
    named: object,
    checkpoint: Path | None,
    rows: int,
    where: Tokenizers,
    extras: Mapping[str, object] = MappingProxyType({}),
    code_folder: Path | None = None,
) -> tuple[Tokenizer, list[str]]:
    """The tokenizer, and what had to be assumed about it. `extras` are the checkpoint's entries."""
    if named is None:
        tokenizer, assumptions = _search(checkpoint, rows, where, extras, code_folder)
    else:
        tokenizer, assumptions = where.adapt(_open_named(named, checkpoint, rows)), []
    assumptions += tokenizer.assumptions
    if tokenizer.size < rows:
        assumptions.append(
            f"The model has {rows} tokens and the tokenizer {tokenizer.size}; the rest are never "
            "generated."
        )
    elif tokenizer.size > rows:
        assumptions.append(
            f"The tokenizer has {tokenizer.size} tokens and the model only {rows}; a prompt that "
            "needs the rest is an error."
        )
    return tokenizer, assumptions


def tokenizer_size_near(named: object, checkpoint: Path | None) -> int | None:
    """That of the named tokenizer, or else of one beside the checkpoint, whatever the model."""
    if named is not None:
        return _open_named(named, checkpoint, 0).size or None
    for path in _usual_files(_folders(checkpoint)[0]):
        with contextlib.suppress(DunnockError):  # the search will say what is wrong with it
            return read_tokenizer(path).size
    return None


def _folders(checkpoint: Path | None) -> list[Path]:
    return nearby_folders(checkpoint) if checkpoint else [Path.cwd()]


def _open_named(named: object, checkpoint: Path | None, rows: int) -> Tokenizer:
    if isinstance(named, str) and named == "cache":  # the MoE script's word for nanochat's own
        paths = [folder / _CACHED for folder in (*_folders(checkpoint), nanochat_base())]
        named = next(filter(Path.is_file, paths), paths[-1])
    return open_tokenizer(named, rows)


def _is_padding(tokens: int, rows: int) -> bool:
    """Whether `rows` is just `tokens` rounded up for speed, or with a few rows to spare."""
    rounded = any(rows == -(-tokens // 2**power) * 2**power for power in range(8))
    return rounded or 0 <= rows - tokens <= rows // 50


def _fits(tokenizer: Tokenizer, rows: int) -> bool:
    """Where ids follow from an order, one token more or less may have shifted them all."""
    if tokenizer.ids_are_recorded:
        return _is_padding(tokenizer.size, rows)
    return tokenizer.size == rows


class _Candidate(NamedTuple):
    path: Path
    meant: bool  # its place says that it is for this model
    expected: bool  # it is where the family keeps its own, so taking it is no assumption
    guessed: bool  # its name only hints at a tokenizer, so it may well be something else
    is_far: bool = False  # it may well be for another model, so a misfit says nothing


def _usual_files(folder: Path) -> Iterator[Path]:
    return (path for each in tokenizer_folders(folder) for path in tokenizer_files(each))


def _candidates(
    folders: list[Path], where: Tokenizers, code_folder: Path | None
) -> Iterator[_Candidate]:
    for folder in folders:
        for pattern in where.files:
            beside = folder == folders[0] and not pattern.endswith(".txt")
            meant = "*" not in pattern and (beside or pattern.endswith("/meta.pkl"))
            expected = meant or ("/" in pattern and "*" not in pattern)
            for name in sorted(glob.glob(pattern, root_dir=folder)):
                yield _Candidate(folder / name, meant, expected, guessed=False)
    if where.or_gpt2:  # a family that is trained at home, with a tokenizer of any kind
        for folder in folders:
            for path in _usual_files(folder):
                meant = path.parent == folders[0] and path.name in (*USUAL_NAMES, "vocab.json")
                is_far = folder not in folders[:2] and path.parent != folder
                yield _Candidate(path, meant, expected=meant, guessed=True, is_far=is_far)
    if code_folder:
        beside_code = filter(is_plainly_named, _usual_files(code_folder))
        for path in itertools.chain(beside_code, files_anywhere_in(project_of(code_folder))):
            yield _Candidate(path, meant=False, expected=False, guessed=True, is_far=True)


def _search(
    checkpoint: Path | None,
    rows: int,
    where: Tokenizers,
    extras: Mapping[str, object],
    code_folder: Path | None,
) -> tuple[Tokenizer, list[str]]:
    misfits, faults, contradicted = [], [], False
    try:
        for tokenizer in map(where.adapt, tokenizers_inside(extras, f"the table in {checkpoint}")):
            if _fits(tokenizer, rows):
                return tokenizer, []
            misfits.append(f"{tokenizer.source} has {tokenizer.size}")
    except DunnockError as error:
        faults.append(str(error))

    may_be_gpt2 = where.or_gpt2 and _is_padding(_GPT2_SIZE, rows)
    folders, seen = _folders(checkpoint), set()
    unread: list[Path] = []
    for path, meant, expected, guessed, is_far in _candidates(folders, where, code_folder):
        # A text may be large, and has far fewer characters than GPT-2 has tokens.
        if path in seen or (path.name == "input.txt" and may_be_gpt2):
            continue
        seen.add(path)
        try:
            tokenizer = where.adapt(read_tokenizer(path, rows))
        except NoVocabularyError:
            unread += filter(is_plainly_named, [path])
            continue
        except DunnockError as error:
            if not guessed:
                raise
            unread += filter(is_plainly_named, [path])
            faults.append(str(error))
        else:
            if _fits(tokenizer, rows):
                taken = f"The tokenizer is taken from {path}, which fits the model."
                return tokenizer, [] if expected else [taken]
            misfits.append(f"{path} has {tokenizer.size}")
            # GPT-2's size is its own, but 256 may be any small vocabulary.
            contradicted |= rows == _BYTES and tokenizer.ids_are_recorded and not is_far
        contradicted |= meant

    if where.or_gpt2 and not contradicted and (may_be_gpt2 or rows == _BYTES):
        name, kind = (GPT2, "GPT-2's") if may_be_gpt2 else ("bytes", "plain bytes")
        taken = f"The tokenizer is taken to be {kind}, which fits the model."
        return open_tokenizer(name, rows), [taken]
    found = f"no tokenizer fits: {listed(dict.fromkeys(misfits))}" if misfits else ""
    wanted = [*where.files, *(["tokenizers and vocabularies of any usual name"] * where.or_gpt2)]
    if unread and not faults:
        faults.append(f"{unread[0]} is in no format that Dunnock reads.")
    in_project = f", and throughout {project_of(code_folder)}" if code_folder else ""
    raise DunnockError(
        f"The model has {rows} tokens, and {found or 'no tokenizer was found'}. "
        + "".join(f"{fault} " for fault in faults[:1])
        + f"Dunnock looked for {listed(wanted)} in {listed(folders)}{in_project}. "
        f"Name the right one with --tokenizer{', or --tokenizer bytes' * (rows == _BYTES)}."
        + (_ADAPTER.format(path=unread[0]) if unread and code_folder else "")
    )
