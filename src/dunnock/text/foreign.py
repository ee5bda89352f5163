"""A user's own tokenizer object."""

import functools
import inspect
from collections.abc import Sized
from typing import Any

from dunnock.errors import DunnockError
from dunnock.text.companions import Companions, default_template
from dunnock.text.ranks import RanksTokenizer
from dunnock.text.tokenizer import Tokenizer, checked_ids


def adopt(foreign: Any, model_size: int) -> Tokenizer:
    """`model_size` stands in if the object does not say how many tokens it has."""
    source = f"a {type(foreign).__name__} object"
    if known := _from_library(foreign, source):
        return known
    if not all(callable(getattr(foreign, name, None)) for name in ("encode", "decode")):
        raise DunnockError(
            f"The tokenizer is {source}. It must be a path, a name on the Hugging Face hub, "
            '"bytes", or an object with encode and decode methods.'
        )
    return _Foreign(foreign, source, _size(foreign) or _without_padding(foreign, model_size))


def _from_library(foreign: Any, source: str) -> Tokenizer | None:
    """The libraries' own objects give up their data. A subclass may do anything, so it does not."""
    library = getattr(foreign, "backend_tokenizer", foreign)  # as transformers wraps it
    package = type(library).__module__.partition(".")[0]
    if package == "tokenizers" and hasattr(library, "to_str"):
        from dunnock.text.huggingface import from_json

        roles = getattr(foreign, "special_tokens_map", {})
        companions = Companions(
            token_names={role: name for role, name in roles.items() if isinstance(name, str)},
            chat_template=default_template(getattr(foreign, "chat_template", None)),
        )
        return from_json(library.to_str(), source, companions)
    if package == "tiktoken":
        state = {
            "pat_str": library._pat_str,
            "mergeable_ranks": library._mergeable_ranks,
            "special_tokens": library._special_tokens,
        }
        return RanksTokenizer(state, source)
    if package == "sentencepiece":
        from dunnock.text.sentencepiece import SentencePieceTokenizer

        content = library.serialized_model_proto()
        added = library.encode("", out_type=int) if content else []  # as it was made to
        companions = Companions(
            adds_start=library.bos_id() in added, adds_end=library.eos_id() in added
        )
        return SentencePieceTokenizer(content, source, companions)
    return None


def _size(foreign: Any) -> int | None:
    if isinstance(foreign, Sized):
        return len(foreign)
    for name in ("n_vocab", "vocab_size", "get_vocab_size"):
        size = getattr(foreign, name, None)
        if isinstance(size := size() if callable(size) else size, int):
            return size
    return None


def _without_padding(foreign: Any, rows: int) -> int:
    """The model's last rows are padding if the object has no entry for them."""
    for size in range(rows, 0, -1):
        try:
            foreign.decode([size - 1])
        except LookupError:
            continue
        except Exception:  # half a character, say, which is a token all the same
            pass
        return size
    return rows


class _Foreign(Tokenizer):
    def __init__(self, foreign: Any, source: str, size: int) -> None:
        super().__init__(source, size, {})
        self._foreign = foreign
        try:
            parameters = inspect.signature(foreign.encode).parameters.keys()
        except ValueError:  # a built-in without a signature
            parameters = {}.keys()
        # How transformers and tiktoken are told to take text as it is.
        plain = {"add_special_tokens": False, "disallowed_special": ()}
        self._plain = {name: value for name, value in plain.items() if name in parameters}

    @functools.cached_property
    def storable(self) -> Tokenizer | None:
        from dunnock.text.twins import find_twin

        held = getattr(self._foreign, "__dict__", {}).values()
        return find_twin(self, filter(None, (_from_library(each, self.source) for each in held)))

    def _encode(self, text: str, first: bool) -> list[int]:
        try:
            ids = self._foreign.encode(text, **self._plain)
        except DunnockError:  # it shows the user's own line already
            raise
        except Exception as error:
            raise DunnockError(f"The tokenizer's encode method failed: {error!r}.") from error
        return checked_ids(ids, self.size)

    def _decode(self, ids: list[int]) -> str:
        try:
            return str(self._foreign.decode(ids)) if ids else ""
        except DunnockError:
            raise
        except Exception as error:
            raise DunnockError(f"The tokenizer's decode method failed: {error!r}.") from error
