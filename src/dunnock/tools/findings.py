"""What `dunnock check` reports, and the two findings that need only running models."""

import statistics
import time
from dataclasses import dataclass, field

from dunnock.loading.divergence import divergence
from dunnock.loading.self_sampling import Text
from dunnock.model import Model
from dunnock.notices import Progress
from dunnock.tools.bench import Workloads

_TEXTS, _TEXT_TOKENS = 4, 128
_MOST_TIMED_TOKENS, _FEWEST_TIMED_TOKENS = 256, 16
_UNCACHED_WORK = 10**12  # parameters times tokens squared: some ten seconds
_MOST_REPEATS, _SECONDS = 5, 1.0


@dataclass(frozen=True)
class Finding:
    check: str
    passed: bool | None
    """None for a measurement, and for a check that does not apply."""
    summary: str
    figures: dict[str, float] = field(default_factory=dict)


def cost_of_bits(exact: Model, narrow: Model) -> Finding:
    """On text that the model samples, as random ids would be unlike anything that it meets."""
    speaker = exact._speaker
    texts = exact.candidates(
        [speaker.start_token or 0],
        max_tokens=min(_TEXT_TOKENS, speaker.context),
        samples=_TEXTS,
        seed=0,
        temperature=1,
        top_k=0,
        top_p=1,
        min_p=0,
        stop=(),
        ignore_eos=True,
        overflow="stop",
    )
    whole = [Text(text.prompt_tokens + text.tokens, 0) for text in texts]
    found = divergence(speaker, narrow._speaker, whole)
    summary = (
        f"Mean KL divergence {found.mean_kl:.2g} nats; the same best token at "
        f"{found.top1_agreement:.1%} of {found.positions} positions."
    )
    return Finding(f"{narrow.info.bits} bits", None, summary, found._asdict())


def speed(models: dict[str, Model]) -> Finding:
    """Of decoding one text. Ratios are to the model named `module`, if there is one."""
    info = next(iter(models.values())).info
    affordable = max(int((_UNCACHED_WORK / max(info.parameters, 1)) ** 0.5), _FEWEST_TIMED_TOKENS)
    tokens = max(min(_MOST_TIMED_TOKENS, affordable, info.context - 1), 1)
    speeds = {}
    with Progress("Measuring", len(models)) as progress:
        for done, (name, model) in enumerate(models.items()):
            progress.reach(done)
            speeds[name] = _tokens_a_second(model, tokens)
    parts = []
    for name, each in speeds.items():
        if name == "module":
            parts.append(f"{each:,.0f} by the module's own loop")
        else:
            ratio = f" ({each / speeds['module']:.1f}x)" if "module" in speeds else ""
            parts.append(f"{each:,.0f} {name.replace('_', ' ')}{ratio}")
    summary = f"Tokens a second, over {tokens}: {', '.join(parts)}."
    return Finding("speed", None, summary, speeds | {"tokens": tokens})


def _tokens_a_second(model: Model, tokens: int) -> float:
    workloads, until = Workloads(model), time.monotonic() + _SECONDS
    speeds = [workloads.decode(tokens)]
    while len(speeds) < _MOST_REPEATS and time.monotonic() < until:
        speeds.append(workloads.decode(tokens))
    return statistics.median(speeds)
