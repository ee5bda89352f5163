"""From a name, a file or an object to a tokenizer. Each library is imported only if needed."""

import os
from pathlib import Path

from dunnock.checkpoints import hub
from dunnock.checkpoints.pytorch import read_pickled
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.errors import DunnockError, shown
from dunnock.files import read_bytes, read_text
from dunnock.text.companions import read_companions
from dunnock.text.foreign import adopt
from dunnock.text.llama2c import Llama2cTokenizer
from dunnock.text.ranks import RanksTokenizer
from dunnock.text.tokenizer import ByteTokenizer, Tokenizer
from dunnock.text.vocabulary import from_table, from_text

USUAL_NAMES = ("tokenizer.json", "tokenizer.model", "tokenizer.bin", "tokenizer.pkl", "meta.pkl")
GPT2 = "openai-community/gpt2"
_GPT2_ENCODINGS = ("gpt2", "r50k_base")  # tiktoken's names for it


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
    for name in USUAL_NAMES:
        if (path / name).exists():
            return read_tokenizer(path / name)
    raise DunnockError(f"{named} holds no {' or '.join(USUAL_NAMES)}. Name the file itself.")


def read_tokenizer(path: Path, model_size: int = 0) -> Tokenizer:
    if path.suffix == ".json":
        from dunnock.text.huggingface import from_json

        return from_json(read_text(path), str(path), read_companions(path.parent))
    if path.suffix == ".model":
        from dunnock.text.sentencepiece import SentencePieceTokenizer

        return SentencePieceTokenizer(read_bytes(path), str(path), read_companions(path.parent))
    if path.suffix == ".bin":
        return Llama2cTokenizer(read_bytes(path), str(path))
    if path.suffix == ".txt":
        return from_text(read_text(path, "utf-8"), str(path), model_size)
    if path.suffix in (".pkl", ".pickle"):
        return _from_pickle(path)
    raise DunnockError(
        f"{path} is not a tokenizer that Dunnock reads. Those end in .json (Hugging Face), .model "
        "(SentencePiece), .bin (llama2.c), .pkl (nanochat, nanoGPT) or .txt (the training text of "
        "a character model)."
    )


def _from_pickle(path: Path) -> Tokenizer:
    content = read_pickled(WeightFile(path))
    if content in _GPT2_ENCODINGS:  # tiktoken pickles its own encodings by name
        return open_tokenizer(GPT2, 0)
    if isinstance(content, dict) and "mergeable_ranks" in content:
        return RanksTokenizer(content, str(path))
    if tokenizer := from_table(content, str(path)):
        return tokenizer
    raise NoVocabularyError(
        f"{path} holds neither a tiktoken encoding nor an `itos` table, but {shown(content)}. "
        "Name the tokenizer itself."
    )
