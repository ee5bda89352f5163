"""`tokenizer.json`, through the tokenizers library."""

import functools
import itertools
import json
import re
from typing import Any

import tokenizers

from dunnock.errors import DunnockError
from dunnock.text.companions import Companions
from dunnock.text.panics import unsound
from dunnock.text.tokenizer import SPACE_MARK, PieceTokenizer, Recipe, Tokenizer, checked_size
from dunnock.text.vocabulary import SPECIAL

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONG_TEXT = 8192  # characters


def from_json(content: str, source: str, companions: Companions) -> Tokenizer:
    library = _parsed(content, source)
    _add_tokens(library, companions)
    steps = _steps(library.decoder, "decoders")
    kinds = {step["type"] for step in steps}
    if kinds == {"ByteLevel"}:
        return _ByteLevel(library, source, companions)
    if steps and all(map(_is_piecewise, steps)):
        return _Piecewise(library, source, companions, steps)
    return _Library(library, source, companions)


def _parsed(content: str, source: str) -> Any:
    try:
        library = tokenizers.Tokenizer.from_str(content)
    except BaseException as error:  # the library raises nothing narrower
        raise unsound(error, source) from None
    # Training may have left these on, and each would silently change a prompt.
    library.no_truncation()
    library.no_padding()
    if getattr(library.model, "dropout", None):
        library.model.dropout = None
    library.encode_special_tokens = True
    return library


def _add_tokens(library: Any, companions: Companions) -> None:
    """Those that only the companions add, or mark as special, as transformers does."""
    own = {entry.content for entry in library.get_added_tokens_decoder().values()}
    new = sorted(companions.added.keys() - own, key=companions.added.__getitem__)
    names, size = [], library.get_vocab_size() if new else 0
    for name in new:
        known = library.token_to_id(name)
        # Any other id shows that the companions are those of another tokenizer in the folder.
        if companions.added[name] == (size if known is None else known):
            names.append(name)
            size += known is None
    # A line end may have a role too, and must stay text.
    marks = filter(SPECIAL.fullmatch, sorted(companions.special - own - companions.added.keys()))
    names += [name for name in marks if library.token_to_id(name) is not None]
    for is_special, run in itertools.groupby(names, companions.special.__contains__):
        (library.add_special_tokens if is_special else library.add_tokens)(list(run))


def _own_size(library: Any) -> int:
    """Listing a large vocabulary is slow, so that is done only if its ids show a gap."""
    count: int = library.get_vocab_size(with_added_tokens=False)
    entry = library.model.id_to_token
    if count and (entry(count - 1) is None or entry(count) is not None):
        return int(max(library.get_vocab(with_added_tokens=False).values())) + 1
    return count


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    """A component's settings as in the file, with any sequence spelled out."""
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return list(state.get(key, [state]))


def _is_piecewise(step: dict[str, Any]) -> bool:
    match step:
        case {"type": "ByteFallback" | "Fuse"}:
            return True
        case {"type": "Metaspace", "replacement": mark}:
            return bool(mark == SPACE_MARK)
        case {"type": "Replace", "pattern": {"String": mark}, "content": " "}:
            return bool(mark == SPACE_MARK)
        case {"type": "Strip", "content": " ", "start": 1, "stop": 0}:
            return True
    return False


class _Library(Tokenizer):
    def __init__(self, library: Any, source: str, companions: Companions) -> None:
        self._library = library
        added = library.get_added_tokens_decoder()
        self._added = {token: entry.content for token, entry in added.items()}
        size = max(_own_size(library), max(added, default=-1) + 1)
        specials = {entry.content: token for token, entry in added.items() if entry.special}
        super().__init__(source, size, specials)
        self.strips_before = {token for token, entry in added.items() if entry.lstrip}
        self.strips_after = {token for token, entry in added.items() if entry.rstrip}
        self._known: dict[str, bool] = {}
        self.token_names, self.chat_template = companions.token_names, companions.chat_template
        self.start_token, self.end_token = (
            self._entry(self.token_names[role]) if role in self.token_names else None
            for role in ("bos_token", "eos_token")
        )
        if isinstance(library.model, tokenizers.models.Unigram):
            self.unknown_token = json.loads(library.model.__getstate__())["unk_id"]
        elif library.model.unk_token is not None:
            self.unknown_token = self._entry(library.model.unk_token)
        if library.post_processor is not None:
            marker = tokenizers.Encoding()
            marker.pad(1, pad_id=size)  # an id of no token, to see where the text would go
            try:
                ids = library.post_processor.process(marker).ids
                place = ids.index(size)
            except BaseException as error:
                raise unsound(error, source) from None
            self.added_before, self.added_after = ids[:place], ids[place + 1 :]

    def recipe(self) -> Recipe:
        return Recipe("huggingface", self._as_json().encode())

    def _as_json(self) -> str:
        """The library would list every id that is missing, up to the largest."""
        checked_size(max(self._library.get_vocab().values(), default=0) + 1, self.source)
        return str(self._library.to_str())

    @functools.cached_property
    def _later_library(self) -> Any:
        """For text after a special token, where one kind of pre-tokenizer adds no space."""
        steps = _steps(self._library.pre_tokenizer, "pretokenizers")
        if not any(step.get("prepend_scheme") == "first" for step in steps):
            return self._library
        content = self._as_json().replace('"prepend_scheme":"first"', '"prepend_scheme":"never"')
        return _parsed(content, self.source)

    def _encode(self, text: str, first: bool) -> list[int]:
        library = self._library if first else self._later_library
        try:
            if len(text) > _LONG_TEXT:  # only a batch lets other threads run meanwhile
                return list(library.encode_batch_fast([text], add_special_tokens=False)[0].ids)
            return list(library.encode(text, add_special_tokens=False).ids)
        except Exception as error:
            raise DunnockError(
                f"The tokenizer ({self.source}) cannot encode this text: {error}. Use only words "
                "from its vocabulary."
            ) from None
        except BaseException as error:
            raise unsound(error, self.source) from None

    def _knows(self, character: str) -> bool:
        """Only a BPE without an unknown token drops anything, and it does so in silence."""
        if character not in self._known:
            library, model = self._library, self._library.model
            normalizer, splitter = library.normalizer, library.pre_tokenizer
            try:
                text = normalizer.normalize_str(character) if normalizer else character
                if splitter:
                    text = "".join(part for part, _ in splitter.pre_tokenize_str(text))
            except BaseException as error:
                raise unsound(error, self.source) from None
            drops = isinstance(model, tokenizers.models.BPE) and model.unk_token is None
            self._known[character] = (
                not drops
                or all(map(model.tokenize, text))
                or any(
                    character in name for name in self._added.values() if name not in self.specials
                )
            )
        return self._known[character]

    def _entry(self, name: str) -> int | None:
        token: int | None = self._library.token_to_id(name)
        return token

    def _decode(self, ids: list[int]) -> str:
        try:
            return str(self._library.decode(ids, skip_special_tokens=False))
        except BaseException as error:
            raise unsound(error, self.source) from None


@functools.cache
def byte_alphabet() -> dict[str, int]:
    """Printable bytes stand for themselves, and the others take the characters from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }


class _ByteLevel(PieceTokenizer, _Library):
    def _piece(self, token: int) -> bytes:
        entry: str = self._library.id_to_token(token) or ""
        alphabet = byte_alphabet()
        if self._library.model.id_to_token(token) is None or not alphabet.keys() >= set(entry):
            return entry.encode()
        return bytes(alphabet[character] for character in entry)


class _Piecewise(PieceTokenizer, _Library):
    """SentencePiece's conventions, or characters that are simply joined."""

    def __init__(
        self, library: Any, source: str, companions: Companions, steps: list[dict[str, Any]]
    ) -> None:
        super().__init__(library, source, companions)
        kinds = {step["type"] for step in steps}
        self._byte_tokens = "ByteFallback" in kinds
        self._space = " " if kinds & {"Metaspace", "Replace"} else SPACE_MARK
        self.dummy_prefix = "Strip" in kinds or any(
            step.get("prepend_scheme", "never") != "never" for step in steps
        )

    def _piece(self, token: int) -> bytes:
        entry: str = self._library.id_to_token(token) or ""
        if self._byte_tokens and (byte := _BYTE_TOKEN.fullmatch(entry)):
            return bytes.fromhex(byte[1])
        return entry.replace(SPACE_MARK, self._space).encode()
