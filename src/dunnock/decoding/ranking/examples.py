"""The examples that a request for a regular expression gives of what it should match."""

import re
from collections.abc import Iterator

_CUES = ("like", r"e\.g\.?", "eg", "such as", "for example", "for instance", "ex", "example")
_AFTER_A_LIST = (
    *("with", "that", "where", "which", "but", "in", "at", "from", "to", "for"),
    *("ignoring", "case", "optional", "nothing", "anywhere"),
)
_MOST_PER_CUE = 4
_LONGEST = 40
_FARTHEST = 1000  # characters after a cue, so that a long request takes linear time

_CUE = re.compile(rf"\b(?:{'|'.join(_CUES)})(?:\s*[:,])?\s+", re.IGNORECASE)
_LIST_END = re.compile(rf"\s(?:{'|'.join(_AFTER_A_LIST)})\b", re.IGNORECASE)
_DIVIDER = re.compile(r"[,;](?:\s*(?:or|and)\s)?|\s(?:or|and)\s", re.IGNORECASE)
_DIGIT_OR_SYMBOL = re.compile(r"[-\d#@$%:/._()]")
_TELEPHONE = re.compile(r"\(\d{3}\) \d{3}-\d{4}")

_FIELD = re.compile("[ymdhs]{1,4}")
_FORMAT = re.compile(rf"\b{_FIELD.pattern}(?:[-/.: ]{_FIELD.pattern}){{1,5}}\b")
_INSTANCES = {
    "yyyy": "2024",
    "yy": "24",
    "mm": "01",
    "m": "1",
    "dd": "31",
    "d": "9",
    "hh": "12",
    "h": "7",
    "ss": "59",
    "s": "5",
}


def examples_in(request: str) -> list[str]:
    """Values after a cue, as in "like #fff or #a1b2c3"; then a date for each "mm/dd/yyyy"."""
    return list(dict.fromkeys([*_listed(request), *_dates(request.lower())]))


def _listed(request: str) -> Iterator[str]:
    for cue in _CUE.finditer(request):
        items = _LIST_END.split(request[cue.end() : cue.end() + _FARTHEST], maxsplit=1)[0]
        for item in _DIVIDER.split(items)[:_MOST_PER_CUE]:
            if _is_a_value(value := item.strip().strip("\"'`").rstrip(".?!")):
                yield value


def _is_a_value(text: str) -> bool:
    """As opposed to words that describe one."""
    is_one_word = len(text) <= _LONGEST and " " not in text.strip("() ")
    return bool((is_one_word and _DIGIT_OR_SYMBOL.search(text)) or _TELEPHONE.fullmatch(text))


def _dates(request: str) -> Iterator[str]:
    for form in _FORMAT.findall(request):
        is_a_format = re.search("[ymd]", form) and re.search("yy|mm|dd|hh", form)
        if is_a_format and all(field in _INSTANCES for field in _FIELD.findall(form)):
            yield _FIELD.sub(lambda field: _INSTANCES[field[0]], form)
