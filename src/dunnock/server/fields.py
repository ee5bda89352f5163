"""A request's fields, as what it asks for. All but OpenAI's own derive from the options' table."""

import re
from dataclasses import dataclass, field
from typing import Any

from dunnock.errors import shown
from dunnock.options import FIELDS, SEEDS, Choice, Draft, Flag, Function, Integer, Kind, Several
from dunnock.server import limits
from dunnock.server.errors import ApiError
from dunnock.server.messages import plain_messages
from dunnock.server.values import Fields, as_object, refuse_rest, refusing_depth, take

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "suffix": ("",),
    "echo": (False,),  # a chat lacks these two
    "best_of": (1,),
    "processors": ([],),
    "store": (False,),
    "modalities": (["text"], []),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "parallel_tool_calls": (True, False),  # there are no tools to call
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("audio", "moderation", "prediction", "web_search_options"), ()),
}
# These label a request, or hint at how to run it, and ask nothing of the answer.
_LABELS = {
    **dict.fromkeys(("user", "safety_identifier", "service_tier"), str),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention"), str),
    **dict.fromkeys(("metadata", "prompt_cache_options"), dict),
}
_SHARED = ("model", "n", "stream", "stream_options", "response_format", "prefill", *FIELDS)
_OF_CHAT = ("messages", "max_completion_tokens", "top_logprobs")
_OF_COMPLETIONS = ("prompt", "echo", "best_of")
_ID = re.compile(r"[0-9]{1,18}")


def _kind_for_clients(kind: Kind) -> Kind | None:
    """None if the option takes only code. JSON holds no function, so a name is all that passes."""
    if isinstance(kind, Draft):
        return Choice(("lookup",))  # other text opens a path, or starts a calibration
    if isinstance(kind, Function):
        return Choice(kind.names)
    return None if isinstance(kind, Several) and isinstance(kind.each, Function) else kind


KINDS = {
    name: kind for name in FIELDS if (kind := _kind_for_clients(FIELDS[name].metadata["kind"]))
} | {"seed": Integer(-(2**63), SEEDS - 1), "logprobs": Integer(0, limits.ALTERNATIVES)}


@dataclass
class Ask:
    is_chat: bool
    prompts: list[str | list[int]] = field(default_factory=list)
    messages: list[dict[str, str]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    prefill: list[int] = field(default_factory=list)
    n: int | None = None
    best_of: int | None = None
    echo: bool = False
    stream: bool = False
    include_usage: bool = False


def check_model(asked: object, name: str) -> None:
    if asked != name:
        raise ApiError(
            f"There is no model {shown(asked)} here. Ask for {name!r}, or give it another name "
            "with `dunnock serve --name`.",
            "model",
            status=404 if isinstance(asked, str) else 400,
            code="model_not_found",
        )


@refusing_depth()
def read(fields: Fields, name: str, *, is_chat: bool) -> Ask:
    """Takes every field out of `fields`, so that whatever is left can be refused."""
    if (model := fields.pop("model", "")) != "":  # the official client cannot leave it out
        check_model(model, name)
    ask = Ask(is_chat)
    (_read_chat if is_chat else _read_completion)(fields, ask)
    _read_stream(fields, ask)
    ask.n = take(fields, "n", Integer(1, limits.SAMPLES))
    ask.prefill = _ids(fields.pop("prefill", []), "prefill")
    _read_format(fields)
    ask.options = _options(fields)
    rest = {k: v for k, v in fields.items() if not isinstance(v, _LABELS.get(k, ()))}
    unsupported = _UNSUPPORTED | dict.fromkeys(_LABELS, ())
    refuse_rest(rest, unsupported, (*_SHARED, *(_OF_CHAT if is_chat else _OF_COMPLETIONS)))
    return ask


def _read_completion(fields: Fields, ask: Ask) -> None:
    if "messages" in fields:
        raise ApiError("messages go to /v1/chat/completions. Here, send a prompt.", "messages")
    prompt = fields.pop("prompt", "")
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_several else [prompt]
    limits.check("prompt", len(prompts), limits.TEXTS, "prompts")
    if prompt == []:
        raise ApiError("prompt is an empty list. Give text or token ids.", "prompt")
    ask.prompts = [each if isinstance(each, str) else _ids(each, "prompt") for each in prompts]
    if isinstance(fields.get("logprobs"), bool) and fields.pop("logprobs"):  # as in a chat
        fields["logprobs"] = 1
    ask.echo = bool(take(fields, "echo", Flag()))
    ask.best_of = take(fields, "best_of", Integer(1, limits.SAMPLES))


def _read_chat(fields: Fields, ask: Ask) -> None:
    ask.messages = plain_messages(fields.pop("messages", None))
    most = take(fields, "max_completion_tokens", Integer(0, limits.NEW_TOKENS))
    if most is not None and fields.setdefault("max_tokens", most) != most:
        raise ApiError("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
    count = take(fields, "top_logprobs", KINDS["logprobs"])
    if take(fields, "logprobs", Flag()):
        fields["logprobs"] = count or 0
    elif count:
        raise ApiError("top_logprobs needs logprobs to be true. Set that too.", "top_logprobs")


def _read_stream(fields: Fields, ask: Ask) -> None:
    ask.stream = bool(take(fields, "stream", Flag()))
    settings = as_object(fields.pop("stream_options", {}), "stream_options", "stream_options")
    ask.include_usage = bool(take(settings, "include_usage", Flag(), "stream_options."))
    refuse_rest(settings, {"include_obfuscation": (False,)}, ["include_usage"], "stream_options.")
    if ask.include_usage and not ask.stream:
        raise ApiError("stream_options needs stream to be true. Set that too.", "stream_options")


def _read_format(fields: Fields) -> None:
    """Turns `response_format` into the option `json_schema`."""
    name = "response_format"
    form = as_object(fields.pop(name, {"type": "text"}), name, name)
    kinds = Choice(("text", "json_object", "json_schema"))
    if (kind := take(form, "type", kinds, f"{name}.")) is None:
        raise ApiError(f"{name} needs a type, {kinds.description}.", name)
    schema: object = {"type": "object"}
    if kind == "json_schema":
        inner = as_object(form.pop("json_schema", None), f"{name}.json_schema", name)
        take(inner, "strict", Flag(), f"{name}.json_schema.")  # the text always obeys the schema
        schema = inner.pop("schema", True)
        rest = {k: v for k, v in inner.items() if k not in ("name", "description")}
        refuse_rest(rest, {}, ["schema"], f"{name}.json_schema.")
    refuse_rest(form, {}, within=f"{name}.")
    if kind == "text":
        return
    if clash := fields.keys() & {"json_schema", "grammar", "regex"}:
        raise ApiError(f"{name} and {min(clash)} conflict. Give only one of them.", name)
    fields["json_schema"] = schema


def _options(fields: Fields) -> dict[str, Any]:
    if isinstance(stop := fields.get("stop"), list):
        fields["stop"] = [each for each in stop if each != ""]
    if fields.get("stop") in ("", []):  # this must not take away the end of a chat's turn
        del fields["stop"]
    if isinstance(bias := fields.get("logit_bias"), dict):  # JSON's keys are always text
        fields["logit_bias"] = {int(k) if _ID.fullmatch(k) else k: v for k, v in bias.items()}
        if len(fields["logit_bias"]) < len(bias):
            raise ApiError("logit_bias names one token twice. Give each once.", "logit_bias")
    options = {name: take(fields, name, KINDS[name]) for name in list(fields) if name in KINDS}
    if "seed" in options:  # OpenAI's may be negative
        options["seed"] %= SEEDS
    return options


def _ids(value: object, name: str) -> list[int]:
    if not isinstance(value, list) or not all(type(each) is int for each in value):
        forms = "text, token ids, or a list of either" if name == "prompt" else "a list of ids"
        raise ApiError(f"{name} must be {forms}, not {shown(value)}.", name)
    return value
