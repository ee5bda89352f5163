"""How a module's prompts start and its texts end. Only its author's script knew."""

import re
from typing import Any

from dunnock.text import Tokenizer
from dunnock.text.template import PROMPT, around_prompt

_BOUNDARY = "<|bos|>"
_NO_MARK = re.compile("unk|pad|mask", re.IGNORECASE)
# A tokenizer.json with no config beside it gives its special tokens no roles.
_END_NAMES = ("<|endoftext|>", "<|end_of_text|>", "<|eos|>", "<eos>", "[eos]", "</s>", "<|eot|>")


def assumed_defaults(tokenizer: Tokenizer, rows: int) -> tuple[dict[str, Any], list[str]]:
    """The template and the stop tokens, and a sentence that says them if there are any."""
    specials = {name: token for name, token in tokenizer.specials.items() if token < rows}
    if _BOUNDARY in specials:
        before = stops = [specials[_BOUNDARY]]
    else:
        # What a tokenizer adds after a text ends a document, and so has no place in a prompt.
        before = [token for token in tokenizer.added_before if token < rows]
        named = [token for name, token in specials.items() if name.lower() in _END_NAMES]
        stops = named if tokenizer.end_token is None else [tokenizer.end_token]
    defaults = {"template": around_prompt(before, [], tokenizer), "stop_tokens": tuple(stops)}
    if not before and not stops and all(_NO_MARK.search(name) for name in specials):
        return defaults, []
    ends = " or ".join(around_prompt([n], [], tokenizer).removesuffix(PROMPT) for n in stops)
    return defaults, [
        f"Going by the tokenizer, the template is taken as {defaults['template']}, and a text ends "
        f"at {ends or 'no token'}. --template and --stop-tokens change that."
    ]
