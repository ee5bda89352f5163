"""OpenAI's messages, as the plain ones that a chat format takes."""

from dunnock.errors import shown
from dunnock.options import Choice, Text
from dunnock.server import limits
from dunnock.server.errors import ApiError
from dunnock.server.values import as_object, refuse_rest, take

_ROLES = Choice(("system", "developer", "user", "assistant"))
# A client may send a reply back just as it came, with its empty fields.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "refusal": ("",),
    **dict.fromkeys(("tool_calls", "annotations"), ([],)),
    **dict.fromkeys(("audio", "function_call", "tool_call_id"), ()),
}


def plain_messages(messages: object) -> list[dict[str, str]]:
    if not isinstance(messages, list) or not messages:
        raise ApiError(
            'messages must be a list such as [{"role": "user", "content": "Hi"}], not '
            f"{shown(messages)}.",
            "messages",
        )
    limits.check("messages", len(messages), limits.ITEMS, "messages", "Drop the oldest.")
    return [_message(each, f"messages[{index}]") for index, each in enumerate(messages)]


def _message(message: object, where: str) -> dict[str, str]:
    fields = as_object(message, where, where)
    role, content = take(fields, "role", _ROLES, f"{where}."), fields.pop("content", None)
    fields.pop("parsed", None)  # the official client's own copy of the content
    if fields.get("name") == "":
        del fields["name"]
    name = take(fields, "name", Text(), f"{where}.")
    refuse_rest(fields, _UNSUPPORTED, ("role", "content", "name"), f"{where}.")
    if isinstance(content, list):
        content = "".join(_text(each, f"{where}.content[{n}]") for n, each in enumerate(content))
    if role is None or not isinstance(content, str):
        raise ApiError(f"{where} needs a role, and a content of text or text parts.", where)
    plain = {"role": "system" if role == "developer" else role, "content": content}
    return plain | {"name": name} if name else plain


def _text(part: object, where: str) -> str:
    fields = as_object(part, where, where)
    kind, text = fields.pop("type", None), fields.pop("text", None)
    if kind != "text" or not isinstance(text, str):
        raise ApiError(
            f'This model reads only text, so {where} must be {{"type": "text", "text": "..."}}, '
            f"not {shown(part)}.",
            where,
        )
    fields.pop("prompt_cache_breakpoint", None)  # every prefix is cached anyway
    refuse_rest(fields, {}, within=f"{where}.")
    return text
