"""From a name, a file or an object to a tokenizer. Each library is imported only if needed."""

import os
from pathlib import Path

from dunnock.checkpoints import hub
from dunnock.errors import DunnockError
from dunnock.files import read_bytes, read_text
from dunnock.text.companions import read_companions
from dunnock.text.foreign import adopt
from dunnock.text.llama2c import Llama2cTokenizer
from dunnock.text.tokenizer import ByteTokenizer, Tokenizer

USUAL_NAMES = ("tokenizer.json", "tokenizer.model", "tokenizer.bin")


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
        return read_tokenizer(path)
    for name in USUAL_NAMES:
        if (path / name).exists():
            return read_tokenizer(path / name)
    raise DunnockError(f"{named} holds no {' or '.join(USUAL_NAMES)}. Name the file itself.")


def read_tokenizer(path: Path) -> Tokenizer:
    if path.suffix == ".json":
        from dunnock.text.huggingface import from_json

        return from_json(read_text(path), str(path), read_companions(path.parent))
    if path.suffix == ".model":
        from dunnock.text.sentencepiece import SentencePieceTokenizer

        return SentencePieceTokenizer(read_bytes(path), str(path), read_companions(path.parent))
    if path.suffix == ".bin":
        return Llama2cTokenizer(read_bytes(path), str(path))
    raise DunnockError(
        f"{path} is not a tokenizer that Dunnock reads. Those end in .json (Hugging Face), "
        ".model (SentencePiece) or .bin (llama2.c)."
    )
