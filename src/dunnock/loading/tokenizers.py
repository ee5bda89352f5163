"""Finding a checkpoint's tokenizer, and checking that it fits."""

import glob
from collections.abc import Iterator
from pathlib import Path

from dunnock.checkpoints.discovery import nanochat_base, nearby_folders
from dunnock.errors import DunnockError, listed
from dunnock.families import Description
from dunnock.text import Tokenizer, open_tokenizer, read_tokenizer
from dunnock.text.opening import GPT2, NoVocabularyError

_GPT2_SIZE = 50257
_CACHED = "tokenizer/tokenizer.pkl"


def choose_tokenizer(
    named: object, checkpoint: Path, description: Description
) -> tuple[Tokenizer, list[str]]:
    """The tokenizer, and what had to be assumed about it."""
    rows = description.logits.size
    assumptions: list[str] = []
    if named is None:
        tokenizer = _search(checkpoint, description, assumptions)
    else:
        is_cache = isinstance(named, str) and named == "cache"
        found = open_tokenizer(_nanochat_cache(checkpoint) if is_cache else named, rows)
        tokenizer = description.tokenizers.adapt(found)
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


def _nanochat_cache(checkpoint: Path) -> Path:
    """What the MoE script means by `--tokenizer cache`."""
    paths = [folder / _CACHED for folder in (*nearby_folders(checkpoint), nanochat_base())]
    return next(filter(Path.is_file, paths), paths[-1])


def _is_padding(tokens: int, rows: int) -> bool:
    """Whether `rows` is just `tokens` rounded up for speed, or with a few rows to spare."""
    rounded = any(rows == -(-tokens // 2**power) * 2**power for power in range(8))
    return rounded or 0 <= rows - tokens <= rows // 50


def _candidates(checkpoint: Path, patterns: tuple[str, ...]) -> Iterator[tuple[Path, str, bool]]:
    """Each file, its pattern, and whether its place says that it was meant for this model."""
    folders = nearby_folders(checkpoint)
    for folder in folders:
        for pattern in patterns:
            beside = folder == folders[0] and not pattern.endswith(".txt")
            meant = "*" not in pattern and (beside or pattern.endswith("/meta.pkl"))
            for name in sorted(glob.glob(pattern, root_dir=folder)):
                yield folder / name, pattern, meant


def _search(checkpoint: Path, description: Description, assumptions: list[str]) -> Tokenizer:
    rows, where = description.logits.size, description.tokenizers
    may_be_gpt2 = where.or_gpt2 and _is_padding(_GPT2_SIZE, rows)
    misfits, contradicted = [], False
    for path, pattern, meant in _candidates(checkpoint, where.files):
        if path.suffix == ".txt" and may_be_gpt2:
            continue  # a text may be large, and has far fewer characters than this
        try:
            tokenizer = where.adapt(read_tokenizer(path, rows))
        except NoVocabularyError:
            continue
        # One character more or less in a text shifts all the ids after it.
        if tokenizer.size == rows or (path.suffix != ".txt" and _is_padding(tokenizer.size, rows)):
            if not meant and ("/" not in pattern or "*" in pattern):  # not the family's own layout
                assumptions.append(f"The tokenizer is taken from {path}, which fits the model.")
            return tokenizer
        misfits.append(f"{path} has {tokenizer.size}")
        contradicted |= meant
    if may_be_gpt2 and not contradicted:
        assumptions.append("The tokenizer is taken to be GPT-2's, which fits the model.")
        return open_tokenizer(GPT2, rows)
    found = f"no tokenizer fits: {listed(misfits)}" if misfits else "no tokenizer was found"
    raise DunnockError(
        f"The model has {rows} tokens, and {found}. Dunnock looked for {listed(where.files)} in "
        f"{listed(nearby_folders(checkpoint))}. Name the right one with --tokenizer."
    )
