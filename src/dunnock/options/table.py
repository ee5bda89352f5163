"""The options of a request. The command line's flags and the manual's table derive from these."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dunnock.errors import DunnockError, shown, suggestion
from dunnock.options.kinds import (
    Bias,
    Choice,
    Draft,
    Flag,
    Function,
    Integer,
    Kind,
    Number,
    Pair,
    Schema,
    Several,
    Table,
    Text,
    Token,
    checked,
)

SEEDS = 2**64
MOST_SAMPLES = 100_000
MOST_BEAMS = 64

_ANY, _SHARE = Number(-math.inf), Number(0, 1)


def _option(default: Any, kind: Kind, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "meaning": meaning})


@dataclass(frozen=True)
class Options:
    max_tokens: int = _option(256, Integer(0), "The most new tokens per sample.")
    stop: tuple[str, ...] = _option(
        (), Several(Text()), "Strings that end the text, and are left out of it."
    )
    stop_tokens: tuple[int | str, ...] = _option(
        (), Several(Token()), "Tokens that end the text, in place of the model's own."
    )
    ban_tokens: tuple[int | str, ...] = _option(
        (), Several(Token()), "Tokens that are never generated."
    )
    ignore_eos: bool = _option(False, Flag(), "Let stop tokens through like any other.")
    overflow: str = _option(
        "slide",
        Choice(("slide", "crop", "stop")),
        "At the end of the context: restart from its last half, recompute the last full window "
        "for every token, or stop.",
    )
    template: str | None = _option(
        None, Text(), "Text around {prompt}, with special tokens by name or as {id:15}."
    )
    heal: bool = _option(
        False, Flag(), "Take back the prompt's last token, and let the model spell it again."
    )
    temperature: float = _option(0.8, Number(0), "Divides the logits; 0 is greedy.")
    top_k: int = _option(50, Integer(0), "Keep the k likeliest tokens; 0 is off.")
    top_p: float = _option(
        1.0, Number(0, 1), "Keep the fewest tokens whose probability reaches p; 1 is off."
    )
    min_p: float = _option(
        0.0, Number(0, 1), "Keep tokens at least this fraction as likely as the best; 0 is off."
    )
    seed: int | None = _option(
        None, Integer(0, SEEDS - 1), "The same seed gives the same text. Drawn if absent."
    )
    samples: int = _option(1, Integer(1, MOST_SAMPLES), "Texts to draw, sharing one prefill.")
    repetition_penalty: float = _option(
        1.0,
        Number(0, above_least=True),
        "Divides the positive logits of tokens already seen, and multiplies the negative; "
        "1 is off.",
    )
    frequency_penalty: float = _option(
        0.0, _ANY, "Subtracted from a token's logit for each time it was generated; 0 is off."
    )
    presence_penalty: float = _option(
        0.0, _ANY, "Subtracted from the logit of each token that was generated; 0 is off."
    )
    penalty_window: int = _option(
        0, Integer(0), "How many of the latest tokens those three penalties see; 0 is all."
    )
    no_repeat_ngram: int = _option(
        0, Integer(0), "No run of this many tokens occurs twice, the prompt included; 0 is off."
    )
    dry: float = _option(
        0.0, Number(0), "The penalty on a token that extends a repeat; 0 is off, 0.8 usual."
    )
    dry_base: float = _option(1.75, Number(1), "Multiplies it for each further token repeated.")
    dry_allowed_length: int = _option(2, Integer(1), "The shortest repeat that is penalised.")
    dry_window: int = _option(0, Integer(0), "How many of the latest tokens DRY sees; 0 is all.")
    dry_breakers: tuple[str, ...] = _option(
        ("\n", ":", '"', "*"), Several(Text()), "A token that holds one of these ends a repeat."
    )
    tail_free: float = _option(
        1.0, _SHARE, "Cut the tail after this share of the probabilities' curvature; 1 is off."
    )
    typical_p: float = _option(
        1.0, _SHARE, "Keep this mass of the tokens whose surprise is nearest the mean; 1 is off."
    )
    top_n_sigma: float = _option(
        0.0, Number(0), "Keep logits within this many standard deviations of the best; 0 is off."
    )
    epsilon_cutoff: float = _option(0.0, _SHARE, "Keep tokens at least this likely; 0 is off.")
    eta_cutoff: float = _option(
        0.0, _SHARE, "Likewise, with a lower bar where the entropy is high; 0 is off."
    )
    xtc: float = _option(
        0.0, _SHARE, "The chance, at each step, of removing the top choices; 0 is off."
    )
    xtc_threshold: float = _option(
        0.1, _SHARE, "Tokens this likely are top choices. The least likely of them stays."
    )
    logit_bias: Mapping[int | str, float] | None = _option(
        None, Table(Token(), Bias()), "Added to these tokens' logits."
    )
    smoothing: float = _option(
        0.0, Number(0), "Multiplies the square of each logit's gap to the best; 0 is off."
    )
    smoothing_curve: float = _option(1.0, Number(1, 3), "From 1, a square, to 3, a cube.")
    dynatemp: tuple[float, float] | None = _option(
        None,
        Pair(Number(0), Number(0), "two temperatures, low and high"),
        "A temperature between these two, by the entropy of each step.",
    )
    dynatemp_exponent: float = _option(
        1.0, Number(0, above_least=True), "Raises the entropy's share of its maximum to this power."
    )
    muse: float = _option(1.0, _SHARE, "Damps the favourites' logits by this factor; 1 is off.")
    muse_top: int = _option(3, Integer(1), "How many favourites are damped.")
    muse_start: float = _option(1.0, _SHARE, "The factor at the start of the ramp.")
    muse_ramp: int = _option(0, Integer(0), "Tokens over which the factor reaches its full effect.")
    mirostat: int = _option(
        0, Integer(0, 2), "Version 1 or 2 of Mirostat, which holds the surprise steady; 0 is off."
    )
    mirostat_tau: float = _option(5.0, Number(0), "The surprise to aim for, in bits.")
    mirostat_eta: float = _option(0.1, Number(0), "How fast it corrects.")
    drugs: Mapping[str, float] | None = _option(
        None,
        Table(Choice(("H", "Q", "A")), Number(0, math.pi)),
        "Turn attention's input (H), queries (Q) or output (A) at random, by up to these radians.",
    )
    drugs_shape: tuple[tuple[float, float], ...] = _option(
        (),
        Several(Pair(_SHARE, Number(0), "a depth from 0 to 1 and a ratio")),
        "Points (depth, ratio) that scale the dose of each layer.",
    )
    drugs_between: str = _option(
        "interpolate", Choice(("interpolate", "ceil", "floor")), "The ratio between two points."
    )
    drugs_prompt: bool = _option(False, Flag(), "Dose the prompt too, which is otherwise clean.")
    drugs_shower: int = _option(
        420, Integer(0), "Recompute the cache without noise after this many tokens; 0 is never."
    )
    order: tuple[str, ...] = _option(
        (), Several(Text()), "The stages of sampling, by name, or the preset llama.cpp."
    )
    processors: tuple[Callable[..., Any], ...] = _option(
        (), Several(Function("ids, logits")), "Your own functions that return new logits."
    )
    beams: int = _option(1, Integer(1, MOST_BEAMS), "The width of a beam search; 1 is off.")
    length_penalty: float = _option(
        0.6, Number(-10, 10), "The power of a beam's length that divides its score."
    )
    length_norm: str = _option(
        "gnmt",
        Choice(("gnmt", "power")),
        "That length: (5 + tokens) / 6, or the tokens with the stop token.",
    )
    beam_stop: str = _option(
        "safe",
        Choice(("safe", "heuristic")),
        "Stop once no live beam can enter the results, or once the best one trails for now.",
    )
    rank: str | Callable[..., Any] | None = _option(
        None,
        Function("prompt, completions", ("score", "mbr", "regex")),
        "Order candidates by score, by minimum Bayes risk (mbr), as regexes, or by your function.",
    )
    examples: tuple[str, ...] | None = _option(
        None, Several(Text()), "What a regex should match. By default, those in the request."
    )
    utility: str | Callable[..., Any] | None = _option(
        None,
        Function("hypothesis, reference", ("chrf", "chrf-aggregate", "exact")),
        "For minimum Bayes risk: chrf (the default), chrf-aggregate, exact, or your function.",
    )
    grammar: str | None = _option(None, Text(), "A GBNF grammar that the text must match.")
    regex: str | None = _option(None, Text(), "A regular expression that all the text must match.")
    json_schema: Mapping[str, Any] | str | bool | None = _option(
        None, Schema(), "A JSON schema that the text must satisfy."
    )
    draft: Any = _option(
        None,
        Draft(),
        "Go faster, to the same text, by checking guesses: lookup, self, a head or a small model.",
    )
    draft_tokens: int | None = _option(
        None, Integer(1, 32), "Guess this many tokens a step. By default the number adapts."
    )
    explain: bool = _option(
        False, Flag(), "Report each step's alternatives, and how many tokens each stage left."
    )
    logprobs: int | None = _option(
        None, Integer(0), "Report each token's log-probability, and this many alternatives."
    )


FIELDS = {field.name: field for field in dataclasses.fields(Options)}


def checked_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Options in their plain form. None means that an option is not set."""
    for name in options:
        if name not in FIELDS:
            hint = suggestion(name, FIELDS) or " `dunnock run --help` lists them."
            raise DunnockError(f"There is no option {shown(name)}.{hint}")
    return {
        name: checked(name, FIELDS[name].metadata["kind"], value)
        for name, value in options.items()
        if value is not None
    }
