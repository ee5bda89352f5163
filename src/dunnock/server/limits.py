"""What one request may cost. `docs/serving.md` states each of these."""

from collections.abc import Mapping, Sequence
from typing import Any

from dunnock.options import Options
from dunnock.server.errors import ApiError

BODY_BYTES = 1 << 20
STALLED_SECONDS = 30.0  # for a body to arrive, and for a client to take what was sent
NEW_TOKENS = 16_384  # of one text
SAMPLES = 64
BEAMS = 32
TEXTS = 256  # prompts, times their samples or beams
TOKENS = 1 << 18  # of all prompts, and again of all answers
REREAD_TOKENS = 1 << 21
ALTERNATIVES = 20
REPORTED = 1 << 18  # log-probabilities
COMPARED_TOKENS = 1 << 20
CHARACTERS_PER_TOKEN = 64
STRINGS, STRING_LENGTH = 32, 256  # of each option whose strings are searched for
ITEMS = 1024  # of messages, and of any other option's list or mapping
_SEARCHED = ("stop", "dry_breakers", "examples")
_USUAL_ALTERNATIVES = 5


def check(param: str, count: int, most: int, what: str, advice: str = "Ask for fewer.") -> None:
    if count > most:
        message = f"This request has {count:,} {what}, and the limit is {most:,}. {advice}"
        raise ApiError(message, param, code="limit_exceeded")


def check_lists(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name in _SEARCHED:
            check(name, len(value), STRINGS, f"strings in {name}", "Give fewer.")
            longest = max(map(len, value), default=0)
            check(name, longest, STRING_LENGTH, f"characters in a string of {name}", "Shorten it.")
        elif isinstance(value, tuple | dict) and name != "json_schema":
            check(name, len(value), ITEMS, f"items in {name}", "Give fewer.")


def check_options(options: Options, prompts: int) -> None:
    each, length = max(options.samples, options.beams), options.max_tokens
    check("max_tokens", length, NEW_TOKENS, "as max_tokens")
    check("samples", options.samples, SAMPLES, "samples")
    check("beams", options.beams, BEAMS, "beams")
    check("n", prompts * each, TEXTS, "texts (prompts, times samples or beams)")
    check("max_tokens", prompts * each * length, TOKENS, "new tokens in all its texts")
    if options.rank == "mbr":
        compared = prompts * each**2 * length
        check("rank", compared, COMPARED_TOKENS, "tokens to compare, in all pairs of its texts")


def check_characters(param: str, lengths: Sequence[int], context: int) -> None:
    """Before tokenising, which takes long and may hold Python's lock."""
    most = CHARACTERS_PER_TOKEN * max(context, 1024)
    if (longest := max(lengths, default=0)) > most:
        raise _too_long(param, f"{longest:,} characters", context)
    check(param, sum(lengths), BODY_BYTES, "characters in its prompts", "Send fewer at once.")


def check_prompts(
    param: str, lengths: Sequence[int], options: Options, context: int, *, echo: bool
) -> None:
    if max(lengths) > context:
        raise _too_long(param, f"{max(lengths)} tokens", context)
    check(param, sum(lengths), TOKENS, "tokens in its prompts", "Send fewer at once.")
    each, length = max(options.samples, options.beams), options.max_tokens
    if options.overflow == "crop":
        reread = each * context * sum(max(n + length - context, 0) for n in lengths)
        check("overflow", reread, REREAD_TOKENS, "tokens to read again", "Use slide, or fewer.")
    if options.drugs and options.drugs_shower:
        showers = each * (length // options.drugs_shower)
        reread = showers * sum(min(n + length, context) for n in lengths)
        check("drugs_shower", reread, REREAD_TOKENS, "tokens to read again", "Shower less often.")
    reported = 0
    if options.logprobs is not None:
        reported += (len(lengths) * length + echo * sum(lengths)) * (1 + options.logprobs)
    if options.explain:
        reported += len(lengths) * length * (1 + (options.logprobs or _USUAL_ALTERNATIVES))
    name = "explain" if options.explain else "logprobs"
    check(name, each * reported, REPORTED, "log-probabilities to report")


def _too_long(param: str, size: str, context: int) -> ApiError:
    return ApiError(
        f"The prompt has {size}, and the model's context is {context} tokens. Shorten it.",
        param,
        code="context_length_exceeded",
    )
