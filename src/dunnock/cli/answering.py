"""Printing the answer to one prompt, and how fast it came."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from dunnock.cli.terminal import Output
from dunnock.model import Completion, Request
from dunnock.notices import logger


@dataclass(frozen=True)
class Style:
    echo: bool
    stream: bool
    json: bool


def answer(request: Request, prompt: str, style: Style) -> None:
    try:
        output = Output()
        if style.json:
            for completion in request.candidates():
                output.write(json.dumps(_as_data(completion), ensure_ascii=False) + "\n")
        else:
            _print_text(request, prompt if style.echo else "", style.stream, output)
    finally:
        request.cancel()
    logger.info("%s", _speed(request.candidates()))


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


def _as_data(completion: Completion) -> dict[str, Any]:
    data = dataclasses.asdict(completion)
    for entry in data["logprobs"] or ():
        entry["alternatives"] = [each._asdict() for each in entry["alternatives"]]
    return data


def _speed(completions: list[Completion]) -> str:
    first = completions[0]
    prompt, new = len(first.prompt_tokens), sum(len(each.tokens) for each in completions)
    # Each sample's first token comes with the prefill, and a stop token costs a step too.
    steps = sum(max(len(each.tokens) - (each.finish_reason != "stop"), 0) for each in completions)
    decode_seconds = max(each.timing.decode_seconds for each in completions)
    reasons = ", ".join(dict.fromkeys(each.finish_reason for each in completions))
    return (
        f"Prefill: {prompt} tokens{_rate(prompt, first.timing.prefill_seconds)}. "
        f"Decode: {new} tokens{_rate(steps, decode_seconds)}. Ended by {reasons}."
    )


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:,.0f} a second" if tokens and seconds else ""
