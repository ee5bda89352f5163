"""Steps of training on a corpus, and a score on the part of it that is held out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dunnock.plan import Plan
from dunnock.tools.draft_training import tables
from dunnock.tools.draft_training.corpus import Corpus
from dunnock.tools.draft_training.muon import Muon
from dunnock.tools.draft_training.network import WINDOW, Batch, Network

FEWEST_ROWS = 12 * (WINDOW + 1)

_VOCABULARY = 4096
# Chains of two cost twice as much, and teach little until the first forecast is good.
_CHAINS_FROM, _SECOND_WEIGHT = 0.7, 0.7
_RUNS, _FEWEST_RUNS, _FEWEST_STEPS_A_PASS = 32, 4, 64  # a little text is taken in smaller steps
_RATE_BY_WIDTH, _VECTOR_RATE, _WARM_UP_STEPS, _COOLING_SHARE = 2.6, 3e-3, 10, 0.6
_HELD_OUT_RUNS, _HELD_OUT_SHARE = 128, 8
_COUNTED_RUNS, _SAMPLED_RUNS = 8192, 256  # to choose the vocabulary by, and for the moments
_USUAL_TEMPERATURE = 0.8


class Acceptance(NamedTuple):
    """The chance that a first guess is right."""

    greedy: float
    sampled: float


class Learner:
    def __init__(self, plan: Plan, corpus: Corpus, device: torch.device) -> None:
        self.steps = 0
        self._corpus, self._device = corpus, device
        # The first texts to end are the shortest, and the last were cut off.
        starts = np.arange(0, corpus.length - WINDOW, WINDOW)
        first, count = len(starts) // 2, min(_HELD_OUT_RUNS, len(starts) // _HELD_OUT_SHARE)
        self._held_out = starts[first : first + count]
        self._starts = np.delete(starts, slice(first - 1, first + count + 1))

        vocabulary = self._commonest(plan.outputs["logits"].size)
        sample = self._batch(_spread(self._starts, _SAMPLED_RUNS)).features.flatten(0, 1)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.network = Network(
                sample.float().cpu(),
                torch.from_numpy(vocabulary),
                torch.from_numpy(tables.embeddings(plan)),
                torch.from_numpy(tables.output_rows(plan, vocabulary)),
            ).to(device)
        self._dtype = _quickest_type(device)
        named = dict(self.network.named_parameters())
        matrices = [named.pop(name) for name in list(named) if name.endswith(".weight")]
        self._muon = Muon(matrices, self._dtype)
        self._adam = torch.optim.Adam(named.values(), betas=(0.9, 0.95))

    def step(self, progress: float) -> None:
        """`progress` runs from 0 to 1 over the whole training."""
        runs = min(max(len(self._starts) // _FEWEST_STEPS_A_PASS, _FEWEST_RUNS), _RUNS)
        epoch, index = divmod(self.steps, len(self._starts) // runs)
        order = np.random.default_rng(epoch).permutation(self._starts)
        batch = self._batch(order[index * runs :][:runs])
        with self._casting():
            forecasts = self.network(batch, 1 + (progress > _CHAINS_FROM))
        losses = [_SECOND_WEIGHT**n * self.network.loss(f, batch) for n, f in enumerate(forecasts)]
        self.network.zero_grad()
        torch.stack(losses).sum().backward()
        self.steps += 1
        share = min(self.steps / _WARM_UP_STEPS, 1, (1 - progress) / _COOLING_SHARE)
        self._muon.step(_RATE_BY_WIDTH / self.network.qkv.in_features * share)
        self._adam.param_groups[0]["lr"] = _VECTOR_RATE * share
        self._adam.step()

    @torch.no_grad()
    def acceptance(self) -> Acceptance:
        """Both draws have the same noise, as they have in decoding."""
        right, rows = torch.zeros(2), 0
        noise = torch.Generator().manual_seed(0)
        for at in range(0, len(self._held_out), _RUNS):
            batch = self._batch(self._held_out[at : at + _RUNS])
            with self._casting():
                (forecast,) = self.network(batch, 1)
            # The model's likeliest, the head's likeliest of the others, and the hint.
            own = forecast.logprobs.topk(min(batch.gaps.shape[-1], len(self.network.bias))).indices
            others = torch.cat([self.network.vocabulary[own], batch.hint[..., None]], -1)
            tokens = torch.cat([batch.likeliest, others], -1)
            logprobs = self.network.logprobs_of(tokens, forecast, batch)
            repeats = (tokens[..., None] == tokens[..., None, :]).tril(-1).any(-1)
            logprobs = logprobs.masked_fill(repeats, -torch.inf)
            gumbel = -torch.empty(tokens.shape).exponential_(generator=noise).log().to(self._device)
            for index, temperature in enumerate((0, _USUAL_TEMPERATURE)):
                drawn = (temperature * gumbel[..., : batch.gaps.shape[-1]] - batch.gaps).argmax(-1)
                guessed = (temperature * gumbel + logprobs).argmax(-1)
                right[index] += int(((drawn == guessed) & forecast.counts).sum())
            rows += int(forecast.counts.sum())
        return Acceptance(*(right / max(rows, 1)).tolist())

    def state(self) -> dict[str, Tensor]:
        """Adam's is left out: it steers only a few vectors, and recovers in some steps."""
        momenta = {f"momentum {n}": each for n, each in enumerate(self._muon.momenta)}
        return {**self.network.state_dict(), **momenta}

    def restore(self, state: Mapping[str, Tensor], steps: int) -> None:
        self.steps = steps
        for name, tensor in self.state().items():
            tensor.copy_(state[name])

    def _casting(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._dtype == torch.bfloat16)

    def _commonest(self, ids: int) -> NDArray[np.int64]:
        """By the model's odds, which know more tokens than were drawn."""
        mass = np.zeros(ids)
        starts = _spread(self._starts, _COUNTED_RUNS)
        for at in range(0, len(starts), _SAMPLED_RUNS):
            rows = self._corpus.read(starts[at : at + _SAMPLED_RUNS], WINDOW)
            odds = np.exp(-rows["gaps"].astype(np.float32))
            odds /= odds.sum(-1, keepdims=True)
            mass += np.bincount(rows["likeliest"].ravel(), odds.ravel(), ids)
        best = np.argsort(-mass, kind="stable")[: min(_VOCABULARY, np.count_nonzero(mass))]
        return np.sort(best).astype(np.int64)

    def _batch(self, starts: NDArray[np.int64]) -> Batch:
        rows = self._corpus.read(starts, WINDOW + 1)

        def field(name: str) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(rows[name])).to(self._device)

        return Batch(
            field("features").view(torch.bfloat16),
            field("token")[:, :-1].long(),
            field("hint")[:, :-1].long(),
            field("matched")[:, :-1].long(),
            field("is_first").cumsum(1),
            field("likeliest")[:, 1:].long(),
            field("gaps")[:, 1:].float(),
        )


def _spread(starts: NDArray[np.int64], most: int) -> NDArray[np.int64]:
    return starts[:: -(-len(starts) // most)]


def _quickest_type(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())
    return torch.bfloat16 if is_native else torch.float32
