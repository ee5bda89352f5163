"""The harness's prompts, which are plain strings even when they hold special tokens."""

import hashlib
import json
from collections.abc import Sequence

from dunnock.decoding.speaker import Speaker
from dunnock.errors import DunnockError
from dunnock.notices import notice
from dunnock.text.chat import Message, checked_messages
from dunnock.text.chat_template import TemplateChat
from dunnock.tools.evaluation.encoding import with_specials
from dunnock.tools.evaluation.tokens import opening_of

_END_OF_MESSAGE = "\ufdd0"  # a noncharacter, which no template writes or trims


class Prompts:
    def __init__(self, speaker: Speaker, add_bos_token: bool | None) -> None:
        self._speaker, self._tokenizer = speaker, (tokenizer := speaker.tokenizer)
        self._encode = with_specials(
            tokenizer, lambda text, first: tokenizer.encode_part(text, first=first)
        )
        self._own_opening = opening_of(speaker)
        self.prefix = self._prefix_token()
        self.opening = self._own_opening
        if add_bos_token is not None:
            self.opening = (self.opening or [self.prefix]) if add_bos_token else []

    def _prefix_token(self) -> int:
        """What stands for an empty context."""
        speaker, tokenizer = self._speaker, self._tokenizer
        starts = *self._own_opening, tokenizer.start_token, tokenizer.end_token, speaker.start_token
        if (token := next((n for n in starts if n is not None and n < speaker.rows), None)) is None:
            newline = tokenizer._knows("\n") and tokenizer._encode("\n", False)
            token = newline[-1] if newline else 0
            notice(f"This model has no start token, so a text with no context follows id {token}.")
        return token

    def plain(self, text: str) -> list[int]:
        return self._speaker._known(self._encode(text))

    def opened(self, text: str) -> list[int]:
        """After the model's opening tokens, unless the text spells them itself."""
        ids = self.plain(text)
        return ids if self._is_opened(ids) else self.opening + ids

    def document(self, text: str) -> list[int]:
        """The prefix, and the ids to score.

        If the tokenizer itself adds a start token, the harness's Hugging Face model scores that
        too, after the prefix. So does this, as the figures are there to be compared.
        """
        is_added = self.opening and self.opening == self._tokenizer.added_before
        return [self.prefix, *(self.opened(text) if is_added else self.plain(text))]

    def _is_opened(self, ids: list[int]) -> bool:
        return ids[:1] == [self.prefix] and self.prefix in self._tokenizer.specials.values()

    def chat(self, messages: Sequence[Message], *, is_begun: bool) -> str:
        """Up to the assistant's reply. If that `is_begun`, it is the last message, left open."""
        *earlier, last = checked_messages(messages)
        form = self._speaker._chat_format
        if not isinstance(form, TemplateChat):
            ids = form.encode(earlier if is_begun else messages)
            text = self._tokenizer.decode(ids[len(self._own_opening) :])  # `opened` restores them
            space = " " * (is_begun and text.endswith(":"))
            return text + space + (last["content"] if is_begun else "")
        if not is_begun:
            return form._render(list(messages))
        marked = {**last, "content": last["content"] + _END_OF_MESSAGE}
        text, mark, _ = form._render([*earlier, marked]).rpartition(_END_OF_MESSAGE)
        if not mark:
            raise DunnockError(
                "The model's chat template leaves out the start of the reply, which this task "
                "gives. Drop --apply_chat_template."
            )
        return text

    @property
    def fingerprint(self) -> str:
        """Of all that `chat` depends on. The harness keeps its prompts in a file of this name."""
        tokenizer = self._tokenizer
        facts = tokenizer.chat_template, tokenizer.token_names, sorted(tokenizer.specials)
        probe = self.chat([{"role": "user", "content": "User"}], is_begun=False)
        return f"dunnock-{hashlib.sha256(json.dumps([facts, probe]).encode()).hexdigest()[:16]}"
