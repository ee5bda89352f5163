"""Finding a checkpoint's tokenizer, and checking that it fits."""

from collections.abc import Iterator
from pathlib import Path

from dunnock.errors import DunnockError, listed
from dunnock.families import Description
from dunnock.text import Tokenizer, open_tokenizer, read_tokenizer

_LEVELS_ABOVE = 3


def choose_tokenizer(
    named: object, checkpoint: Path, description: Description
) -> tuple[Tokenizer, list[str]]:
    """The tokenizer, and what had to be assumed about it."""
    rows = description.logits.size
    assumptions = []
    if named is not None:
        tokenizer = open_tokenizer(named, rows)
    else:
        path, tokenizer = _search(checkpoint, description)
        if path.parent != checkpoint.absolute().parent:
            assumptions.append(
                f"The tokenizer is {path}, which is not beside the model but fits it."
            )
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


def is_padding(tokens: int, rows: int) -> bool:
    """Whether `rows` is just `tokens` rounded up for speed, or with a few rows to spare."""
    rounded = any(rows == -(-tokens // 2**power) * 2**power for power in range(8))
    return rounded or 0 <= rows - tokens <= rows // 50


def _folders(checkpoint: Path) -> list[Path]:
    # Not resolved: files in the hub's cache are links into a folder of blobs.
    return list(dict.fromkeys([*checkpoint.absolute().parents[: 1 + _LEVELS_ABOVE], Path.cwd()]))


def _candidates(checkpoint: Path, description: Description) -> Iterator[Path]:
    for folder in _folders(checkpoint):
        yield from filter(Path.is_file, (folder / name for name in description.tokenizer_files))


def _search(checkpoint: Path, description: Description) -> tuple[Path, Tokenizer]:
    rows = description.logits.size
    misfits = []
    for path in _candidates(checkpoint, description):
        tokenizer = read_tokenizer(path)
        if is_padding(tokenizer.size, rows):
            return path, tokenizer
        misfits.append(f"{path} has {tokenizer.size}")
    found = f"no tokenizer fits: {listed(misfits)}" if misfits else "no tokenizer was found"
    raise DunnockError(
        f"The model has {rows} tokens, and {found}. Dunnock looked for "
        f"{listed(description.tokenizer_files)} in {listed(_folders(checkpoint))}. "
        "Name the right one with --tokenizer."
    )
