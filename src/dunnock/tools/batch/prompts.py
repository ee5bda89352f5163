"""From a row to its prompt. Patterns are read once, and a cell is only ever text."""

import re
from dataclasses import dataclass

from dunnock.errors import DunnockError, listed, shown
from dunnock.tools.rows import Row, Table, as_text, find_column, folded

_PROMPT = "prompt"
_BRACED = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")
_LIKE_A_NAME = re.compile(r"\s*[^\W\d][\w .-]*")


@dataclass(frozen=True)
class Pattern:
    """Texts, with a field between each two."""

    texts: tuple[str, ...]
    fields: tuple[str | None, ...]  # columns as the file spells them; None is the prompt


@dataclass(frozen=True)
class Prompts:
    """The prompt is text made of cells. A template goes around it, and may hold more cells."""

    prompt: Pattern | None  # None if the template takes cells alone
    template: Pattern | None

    def cells(self, row: Row) -> list[str]:
        """The text for each field of the template, or else the prompt alone."""
        if row.fault:
            raise DunnockError(row.fault)
        fields = self.template.fields if self.template else (None,)
        columns = self.prompt.fields if self.prompt else ()
        texts = {name: _text(row, name) for name in (*columns, *fields) if name is not None}
        if not "".join(texts.values()).strip():
            verb = "is" if len(texts) == 1 else "are all"
            raise DunnockError(f"Its {listed(map(shown, texts))} {verb} empty.")
        prompt = ""
        if self.prompt:
            is_bare = self.prompt.texts == ("", "")
            if is_bare and isinstance(value := row.values[str(columns[0])], list | dict):
                raise DunnockError(f"Its {shown(columns[0])} must be text, not {shown(value)}.")
            pairs = zip(columns, self.prompt.texts[1:], strict=True)
            prompt = self.prompt.texts[0] + "".join(texts[str(n)] + after for n, after in pairs)
        return [prompt if name is None else texts[name] for name in fields]


def _text(row: Row, column: str) -> str:
    if column not in row.values:
        raise DunnockError(f"It has no {shown(column)}.")
    value = row.values[column]
    if value is None or value != value:  # pandas writes a missing value as NaN
        raise DunnockError(f"Its {shown(column)} is null.")
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise DunnockError(f"Its {shown(column)} is not UTF-8 text.") from None
    return as_text(value)


def prompts_of(table: Table, prompt: str | None, template: str | None) -> Prompts:
    around = None if template is None else _pattern(table, template, "--template")
    if around and None not in around.fields:
        if prompt is not None:
            raise DunnockError(
                "--template has no {prompt}, so --prompt would be lost. Write it where it belongs."
            )
        return Prompts(None, around)
    if prompt is not None:
        return Prompts(_pattern(table, prompt, "--prompt"), around)
    example = shown(f"{{{_likeliest_prompt(table)}}}")
    advice = f"To use other columns, name them, as in --prompt {example}."
    return Prompts(Pattern(("", ""), (find_column(table, _PROMPT, advice),)), around)


def _likeliest_prompt(table: Table) -> str:
    """The first column whose first cell has several words, or else the last."""
    first = next(iter(table)).values
    names = [name for name in table.columns if folded(name) not in ("", "answer")] or ["name"]
    return next((name for name in names if " " in as_text(first.get(name)).strip()), names[-1])


def _pattern(table: Table, text: str, flag: str) -> Pattern:
    """Braces around anything but a name are text, so JSON and regexes need no escapes."""
    known = set(map(folded, table.columns))
    texts, end = [""], 0
    fields: list[str | None] = []
    for match in _BRACED.finditer(text):
        name = match[1] or match[2]
        if not (_LIKE_A_NAME.fullmatch(name) or (name.strip() and folded(name) in known)):
            continue
        texts[-1] += text[end : match.start()]
        end = match.end()
        if match[1]:
            texts[-1] += f"{{{name}}}"
            continue
        is_prompt = flag == "--template" and folded(name) == _PROMPT
        advice = f"If {match[0]} in {flag} is only text, double its braces."
        fields.append(None if is_prompt else find_column(table, name, advice))
        texts.append("")
    texts[-1] += text[end:]
    if not fields:
        raise DunnockError(
            f"{flag} {shown(text)} takes nothing from a row. Put a column's name in single braces: "
            f"{listed(f'{{{column}}}' for column in table.columns)}."
        )
    return Pattern(tuple(texts), tuple(fields))
