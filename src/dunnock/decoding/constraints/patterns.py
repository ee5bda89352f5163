"""Regular expressions that llguidance would misread in silence."""

import re

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z]*x[a-zA-Z-]*[:)]")


def pattern_fault(pattern: str) -> str | None:
    """Its `regex_to_lark` drops a last backslash, and turns a verbose layout into text."""
    unescaped = _ESCAPE.sub("_", pattern)
    if unescaped.endswith("\\"):
        return "ends in a lone backslash. Double it, or remove it."
    if _VERBOSE_FLAG.search(unescaped):
        return "has the flag x, which is not supported. Remove its layout."
    return None
