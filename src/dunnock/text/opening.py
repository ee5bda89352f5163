"""From a name, a file or an object to a tokenizer. Each library is imported only if needed."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dunnock.checkpoints import hub
from dunnock.checkpoints.pytorch import is_pytorch, read_pickled
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.errors import DunnockError, shown
from dunnock.files import read_bytes, read_text
from dunnock.text.companions import Companions, read_companions
from dunnock.text.foreign import adopt
from dunnock.text.llama2c import Llama2cTokenizer
from dunnock.text.places import USUAL_NAMES, merges_of, tokenizer_files, vocabulary_of
from dunnock.text.ranks import RanksTokenizer
from dunnock.text.tables import Table, from_table, plain_name, tables_in
from dunnock.text.tokenizer import ByteTokenizer, Tokenizer
from dunnock.text.vocabulary import from_text

GPT2 = "openai-community/gpt2"
_GPT2_ENCODINGS = ("gpt2", "r50k_base")  # tiktoken's names for it
# The tokenizers library's own form, told from a table without parsing megabytes twice.
_MOST_TRAINING_MB = 4096
_LIBRARY_JSON = re.compile(r'"post_processor"\s*:\s*(\{|null)|"model"\s*:\s*\{\s*(\}|"type")')


class NoVocabularyError(DunnockError):
    """The file is sound, but holds no tokenizer."""


def open_tokenizer(named: object, model_size: int) -> Tokenizer:
    if isinstance(named, Tokenizer):
        return named
    if not isinstance(named, str | os.PathLike):
        return adopt(named, model_size)
    if named == "bytes":
        return ByteTokenizer()
    from_hub = isinstance(named, str) and hub.is_hub_name(named)
    path = hub.tokenizer_folder(str(named)) if from_hub else Path(os.path.expanduser(named))
    if not os.path.exists(path):
        raise DunnockError(
            f"There is no tokenizer {path}. Name a file, a folder, a model on the Hugging Face hub "
            'as owner/name, or "bytes".'
        )
    if not path.is_dir():
        return read_tokenizer(path, model_size)
    for file in tokenizer_files(path):
        try:
            return read_tokenizer(file, model_size)
        except NoVocabularyError:
            continue
    raise DunnockError(
        f"{named} holds no {' or '.join(USUAL_NAMES)}, nor a vocabulary. Name the file itself."
    )


def read_tokenizer(path: Path, model_size: int = 0) -> Tokenizer:
    """`model_size` decides between readings where a file has several."""
    path = vocabulary_of(path) or path
    match path.suffix.lower() or _suffix_by_content(path):
        case ".json":
            return _from_json(path, model_size)
        case ".model":
            return _from_model(path)
        case ".bin":
            return Llama2cTokenizer(read_bytes(path), str(path))
        case ".txt":
            return _from_text(path, model_size)
        case ".pkl" | ".pickle" | ".pt" | ".pth":
            return _from_data(read_pickled(WeightFile(path)), path, model_size)
    raise DunnockError(
        f"{path} is not a tokenizer that Dunnock reads. Those end in .json (Hugging Face, or a "
        "table), .model (SentencePiece, minbpe), .bin (llama2.c), .pkl or .pt (tiktoken, or a "
        "table) or .txt (a list of tokens, or the training text of a character model)."
    )


def _suffix_by_content(path: Path) -> str:
    file = WeightFile(path)
    if is_pytorch(file):
        return ".pkl"
    return ".json" if file.start.decode("utf-8-sig", "replace").lstrip()[:1] in ("{", "[") else ""


def tokenizers_inside(extras: Mapping[str, object], source: str) -> Iterator[Tokenizer]:
    """Those among the plain entries of a checkpoint."""
    for name, entry in extras.items():
        if isinstance(entry, Mapping) and "mergeable_ranks" in entry:
            yield RanksTokenizer(dict(entry), source)
        elif isinstance(entry, str) and "tok" in plain_name(name) and _LIBRARY_JSON.search(entry):
            from dunnock.text.huggingface import from_json

            yield from_json(entry, source, Companions())
    for table in tables_in(extras, "", may_be_bare=False):
        yield from_table(table, source)


def _from_json(path: Path, model_size: int) -> Tokenizer:
    text = read_text(path)
    if _LIBRARY_JSON.search(text):
        from dunnock.text.huggingface import from_json

        return from_json(text, str(path), read_companions(path.parent))
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DunnockError(f"{path} is not valid JSON: {error}. Copy it again.") from None
    if (merges := merges_of(path)) and (tables := tables_in(content, "", may_be_bare=True)):
        from dunnock.text.merges import from_merges

        companions = read_companions(path.parent)
        return from_merges(tables[0].pairs, read_text(merges), str(path), companions)
    return _from_data(content, path, model_size)


def _from_model(path: Path) -> Tokenizer:
    content = read_bytes(path)
    if b"minbpe v1" in content[:16]:
        from dunnock.text.merges import from_minbpe

        return from_minbpe(read_text(path), str(path))
    from dunnock.text.sentencepiece import SentencePieceTokenizer

    return SentencePieceTokenizer(content, str(path), read_companions(path.parent))


def _from_text(path: Path, model_size: int) -> Tokenizer:
    """A token per line if the name says so, unless they are characters with line ends among them.

    A line end cannot be a line of its own. Scripts that write one read the file as a training text.
    """
    if re.search("vocab|tokens|words|chars", path.stem.lower()):
        text = re.sub(r"\r\n?", "\n", read_text(path))
        lines = text.removesuffix("\n").split("\n")
        are_characters = max(map(len, lines)) <= 1
        is_text = are_characters and ("" in lines or len(lines) + 1 == model_size)
        if not are_characters:  # an editor may leave spaces after words, and lines after the last
            lines = [line.rstrip(" \t") or line[:1] for line in text.rstrip().split("\n")]
        if len(lines) > 1 and not is_text:
            if spaced := next((line for line in lines if len(line.split()) > 1), None):
                raise DunnockError(
                    f"{path} has the line {shown(spaced)}, so it is not a list with one token on "
                    "each line. Save the table as JSON. If it is the training text, rename it."
                )
            return from_table(Table(list(enumerate(lines)), False, {}), str(path))
    return from_text(read_text(path, "utf-8", _MOST_TRAINING_MB), str(path), model_size)


def _merges_in(content: Any) -> Any:
    entries = content.items() if isinstance(content, dict) else ()
    named = (value for key, value in entries if "merge" in plain_name(key))
    return next((each for each in named if isinstance(each, list | tuple | dict)), None)


def _from_data(content: Any, path: Path, model_size: int) -> Tokenizer:
    if content in _GPT2_ENCODINGS:  # tiktoken pickles its own encodings by name
        return open_tokenizer(GPT2, 0)
    if isinstance(content, dict) and "mergeable_ranks" in content:
        return RanksTokenizer(content, str(path))
    if merges := _merges_in(content):
        from dunnock.text.byte_merges import from_byte_merges

        if tokenizer := from_byte_merges(content, merges, str(path)):
            return tokenizer
    if not (tables := tables_in(content, path.stem, may_be_bare=True)):
        raise NoVocabularyError(
            f"{path} holds neither a tokenizer nor a table of text and whole-number ids, such as "
            f"`stoi` or `itos`, but {shown(content)}. Name the tokenizer itself."
        )
    fitting = (table for table in tables if max(table.pairs)[0] + 1 == model_size)
    return from_table(next(fitting, tables[0]), str(path))
