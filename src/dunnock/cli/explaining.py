"""`--explain`: the text coloured by probability, and how each of its tokens was chosen."""

import itertools
import math
from collections.abc import Iterator

from dunnock.cli.terminal import Colour, Output
from dunnock.model import Completion, Model

_BANDS = (
    (0.8, Colour.GREEN),
    (0.4, Colour.CYAN),
    (0.1, Colour.YELLOW),
    (0.01, Colour.MAGENTA),
    (0.0, Colour.RED),
)


def coloured(completion: Completion, model: Model) -> Iterator[tuple[str, Colour | None]]:
    """The text, in pieces. A character of several tokens has their joint probability."""
    stream = model.tokenizer.stream(completion.prompt_tokens)
    colours: list[Colour] = []  # one per character
    decoded, logprob = [], 0.0
    for token, step in zip(completion.tokens, completion.steps or (), strict=False):
        decoded.append(piece := stream.push([token]))
        logprob += step.chosen.logprob
        if piece:
            colours += [_colour(logprob)] * len(piece)
            logprob = 0.0
    decoded.append(rest := stream.finish())
    colours += [_colour(logprob)] * len(rest)
    # Healing cuts the start of what the tokens spell, and a stop string cuts the end.
    start = "".join(decoded).find(completion.text)
    if start < 0:
        yield completion.text, None
        return
    characters = zip(completion.text, colours[start:], strict=False)
    for colour, run in itertools.groupby(characters, key=lambda pair: pair[1]):
        yield "".join(character for character, _ in run), colour


def print_steps(completion: Completion, output: Output) -> None:
    if not completion.steps:
        return
    output.write("\n")
    if output.has_colours:
        output.write("The model's probability:")
        for least, colour in _BANDS:
            output.write(f"  from {least:.0%}" if least else "  less", colour)
        output.write("\n")
    output.write(f"  {'model':>7} {'chance':>7} {'id':>7}  token\n", Colour.FAINT)
    for number, step in enumerate(completion.steps, 1):
        left = ", ".join(f"{stage.left:,} after {stage.name}" for stage in step.stages)
        output.write(f"Step {number}{': ' if left else ''}{left}\n")
        listed = any(each.token == step.chosen.token for each in step.alternatives)
        for each in step.alternatives if listed else [*step.alternatives, step.chosen]:
            is_chosen = each.token == step.chosen.token
            chance = "-" if each.removed_by else _percent(each.chance)
            # A repr shows white space, and escapes whatever a terminal would act on.
            line = (
                f"{'>' if is_chosen else ' '} {_percent(math.exp(each.logprob)):>7} {chance:>7} "
                f"{each.token:>7}  {each.text!r}"
            )
            if each.removed_by:
                output.write(f"{line:<44}  removed by {each.removed_by}\n", Colour.FAINT)
            else:
                output.write(f"{line}\n", _colour(each.logprob) if is_chosen else None)


def _percent(probability: float) -> str:
    return "<0.1%" if 0 < probability < 0.0005 else f"{probability:.1%}"


def _colour(logprob: float) -> Colour:
    return next(colour for least, colour in _BANDS if math.exp(logprob) >= least)
