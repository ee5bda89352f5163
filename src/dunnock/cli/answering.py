"""Printing the answer to one prompt, and how fast it came."""

import dataclasses
import json
import math
from dataclasses import dataclass

from dunnock.cli.explaining import coloured, print_steps
from dunnock.cli.terminal import Output
from dunnock.model import Completion, Model, Request
from dunnock.notices import logger
from dunnock.options import Options


@dataclass(frozen=True)
class Style:
    options: Options
    show: int | None
    stream: bool
    json: bool


def answer(model: Model, request: Request, opening: str, style: Style) -> None:
    """`opening` is printed before each text."""
    options = style.options
    try:
        output = Output()
        if style.json:
            for completion in _wanted(request, style):
                output.write(json.dumps(_as_data(completion), ensure_ascii=False) + "\n")
        elif style.show or options.explain or _has_a_best(options):
            for place, completion in enumerate(_wanted(request, style)):
                if place and (options.explain or not style.show):
                    output.write("---\n")
                _print_whole(model, completion, opening, bool(style.show), output)
        else:
            _print_text(request, opening, style.stream, output)
    finally:
        request.cancel()
    completions = [request.result()] if options.beams > 1 else request.candidates()
    logger.info("%s", _speed(completions, options))


def _has_a_best(options: Options) -> bool:
    return options.beams > 1 or (options.rank is not None and options.samples > 1)


def _wanted(request: Request, style: Style) -> list[Completion]:
    candidates = request.candidates()
    if _has_a_best(style.options):
        return candidates[: style.show or 1]
    if style.show:
        return sorted(candidates, key=lambda each: -each.score)[: style.show]
    return candidates


def _print_whole(
    model: Model, completion: Completion, opening: str, scored: bool, output: Output
) -> None:
    score = f"{completion.score:7.3f}  " if scored else ""
    pieces = coloured(completion, model) if completion.steps else [(completion.text, None)]
    for text, colour in [(score + opening, None), *pieces]:
        output.write(text.replace("\n", "\n" + " " * len(score)), colour)
    output.write("\n")
    print_steps(completion, output)


def _print_text(request: Request, opening: str, stream: bool, output: Output) -> None:
    """The first sample streams while the others, which run beside it, wait their turn."""
    shown = False
    try:
        for chunk in request if stream else ():
            if chunk.sample == 0:
                output.write(chunk.text if shown else opening + chunk.text)
                shown = True
        completions = request.candidates()
    finally:
        if shown:
            output.write("\n")
    for sample, completion in enumerate(completions):
        if sample > 0 or not shown:
            rule = "---\n" if sample else ""
            output.write(f"{rule}{opening}{completion.text}\n")


def _as_data(value: object) -> object:
    """Records become objects. JSON has no infinity, so the log of zero becomes null."""
    if dataclasses.is_dataclass(value):
        return {
            each.name: _as_data(getattr(value, each.name)) for each in dataclasses.fields(value)
        }
    if hasattr(value, "_asdict"):
        return {name: _as_data(each) for name, each in value._asdict().items()}
    if isinstance(value, list):
        return [_as_data(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _speed(completions: list[Completion], options: Options) -> str:
    first = completions[0]
    prompt, new = len(first.prompt_tokens), sum(len(each.tokens) for each in completions)
    # Each sample's first token comes with the prefill, and a stop token costs a step too.
    steps = sum(max(len(each.tokens) - (each.finish_reason != "stop"), 0) for each in completions)
    decode_seconds = max(each.timing.decode_seconds for each in completions)
    reasons = ", ".join(dict.fromkeys(each.finish_reason for each in completions))
    drafted = sum(each.timing.drafted for each in completions)
    accepted = sum(each.timing.accepted for each in completions)
    drafts = f"Draft: {_tokens(drafted)}, {accepted} accepted. " if drafted or options.draft else ""
    return (
        f"Prefill: {_tokens(prompt)}{_rate(prompt, first.timing.prefill_seconds)}. "
        f"Decode: {_tokens(new)}{_rate(steps, decode_seconds)}. {drafts}Ended by {reasons}."
    )


def _tokens(count: int) -> str:
    return f"{count} token{'s' * (count != 1)}"


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:,.0f} a second" if tokens and seconds else ""
