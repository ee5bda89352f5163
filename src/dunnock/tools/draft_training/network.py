"""The head in PyTorch, and its loss. `exporting` describes the same network as a plan."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dunnock.decoding.drafting.matching import LONGEST_MATCH

WINDOW = 64  # rows that attention sees, and so the rows that are trained together
HEAD_SIZE = 64
EPSILON = 1e-5
_STATE_WEIGHT = 4  # in the loss; a close forecast keeps the later guesses of a chain right
_NEVER = -1e4  # a log-probability


class Batch(NamedTuple):
    """Runs of rows, `[runs, WINDOW]` unless it says otherwise."""

    features: Tensor  # [runs, WINDOW + 1, width]: row r is to forecast r + 1
    token: Tensor
    hint: Tensor
    matched: Tensor
    text: Tensor  # [runs, WINDOW + 1], a number for each
    likeliest: Tensor  # [runs, WINDOW, LIKELIEST], after the token
    gaps: Tensor  # likewise


class Forecast(NamedTuple):
    features: Tensor  # [runs, WINDOW, width], standardised
    logprobs: Tensor  # [runs, WINDOW, vocabulary], among themselves
    shares: Tensor  # [runs, WINDOW, 3], in logarithms: of the vocabulary, the hint, and the rest
    counts: Tensor  # [runs, WINDOW]: whether the row's whole chain lies within one text


def rope_frequencies() -> Tensor:
    frequencies: Tensor = 1e4 ** -(torch.arange(HEAD_SIZE // 2) / (HEAD_SIZE // 2))
    return frequencies


def _normed(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=EPSILON)


def _linear(inputs: int, outputs: int, *, zeros: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    if zeros:
        nn.init.zeros_(layer.weight)
    return layer


class Network(nn.Module):
    vocabulary: Tensor
    slots: Tensor
    embeddings: Tensor
    mean: Tensor
    deviation: Tensor
    output: Tensor

    def __init__(
        self, sample: Tensor, vocabulary: Tensor, embeddings: Tensor, output: Tensor
    ) -> None:
        """`sample` holds hidden states. `output` has the model's rows for the vocabulary.

        It starts by forecasting the mean state, and so by guessing as the model does on average.
        """
        super().__init__()
        width, embedded = sample.shape[1], embeddings.shape[1]
        mean, deviation = _moments(sample)
        centre, spread = _moments(embeddings[vocabulary])
        slots = torch.full((len(embeddings),), -1)
        slots[vocabulary] = torch.arange(len(vocabulary))
        # A constant shared by all logits would only use up the precision of bfloat16.
        bias = output[:, :-1] @ mean + output[:, -1]
        self.level = float(bias.mean())
        for name, tensor in {
            "vocabulary": vocabulary,
            "slots": slots,
            "embeddings": embeddings.sub_(centre).div_(spread).bfloat16(),
            "mean": mean,
            "deviation": deviation,
            "output": output[:, :-1] * deviation,
        }.items():
            self.register_buffer(name, tensor, persistent=False)

        inner = -(-width // HEAD_SIZE) * HEAD_SIZE
        attended = max(2 * inner // 3 // HEAD_SIZE, 1) * HEAD_SIZE
        hidden = 8 * inner // 3 // HEAD_SIZE * HEAD_SIZE
        self.of_features = _linear(width, inner)
        self.of_token, self.of_hint = _linear(embedded, inner), _linear(embedded, inner)
        self.of_match = nn.Parameter(torch.zeros(LONGEST_MATCH + 1, inner))
        self.qkv, self.merge = _linear(inner, 3 * attended), _linear(attended, inner, zeros=True)
        self.up, self.down = _linear(inner, 2 * hidden), _linear(hidden, inner, zeros=True)
        self.forecast = _linear(inner, width, zeros=True)
        self.forecast_bias = nn.Parameter(torch.zeros(width))
        self.rivals = nn.Parameter(torch.zeros(2, inner))
        self.rivals_bias = nn.Parameter(torch.full((2,), -2.0))
        self.bias = nn.Parameter(bias - self.level)

    def standardised(self, features: Tensor) -> Tensor:
        return (features.float() - self.mean) / self.deviation

    def forward(self, batch: Batch, depth: int) -> list[Forecast]:
        """At depth d, a row is the end of a chain of d forecasts from one of the model's states."""
        hinted = self.embeddings[batch.hint] * (batch.matched > 0)[..., None]
        told = self.of_token(self.embeddings[batch.token].float()) + self.of_hint(hinted.float())
        told = told + functional.embedding(batch.matched, self.of_match).to(told.dtype)
        same_text = batch.text[:, None, :-1, None] == batch.text[:, None, None, :-1]
        counts = batch.text[:, 1:] == batch.text[:, :-1]
        features = self.standardised(batch.features[:, :-1])
        seen: list[tuple[Tensor, Tensor]] = []
        forecasts = []
        for _ in range(depth):
            x = told + self.of_features(features)
            x = x + self.merge(self._attended(_normed(x), seen, same_text))
            gate, value = self.up(_normed(x)).chunk(2, -1)
            x = _normed(x + self.down(functional.silu(gate) * value))
            features = functional.linear(x, self.forecast.weight, self.forecast_bias)
            logprobs = functional.linear(features, self.output, self.bias).log_softmax(-1)
            copy, rest = functional.linear(x, self.rivals, self.rivals_bias).float().unbind(-1)
            copy = copy.masked_fill(batch.matched == 0, _NEVER)
            shares = torch.stack([torch.zeros_like(rest), copy, rest], -1).log_softmax(-1)
            forecasts.append(Forecast(features, logprobs, shares, counts))
            features = functional.pad(features[:, :-1], (0, 0, 1, 0))
            counts = counts & functional.pad(counts[:, :-1], (1, 0))
        return forecasts

    def _attended(self, x: Tensor, seen: list[tuple[Tensor, Tensor]], same_text: Tensor) -> Tensor:
        """A row sees the model's states up to the start of its chain, and then that chain."""
        positions = torch.arange(WINDOW, device=x.device)
        angles = positions[:, None] * rope_frequencies().to(x.device)
        # [3, runs, heads, WINDOW, HEAD_SIZE]
        qkv = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        cos, sin = angles.cos().to(qkv.dtype), angles.sin().to(qkv.dtype)
        first, second = qkv[:2].chunk(2, -1)
        queries, keys = torch.cat([first * cos - second * sin, first * sin + second * cos], -1)
        depth, distance = len(seen), positions[:, None] - positions
        seen.append((keys, qkv[2]))
        visible = [distance >= depth, *(distance == back for back in reversed(range(depth)))]
        mask = torch.cat([each & same_text for each in visible], -1)
        keys, values = (torch.cat(each, 2) for each in zip(*seen, strict=True))
        attended = functional.scaled_dot_product_attention(queries, keys, values, mask)
        return attended.transpose(1, 2).flatten(2)

    def logprobs_of(self, tokens: Tensor, forecast: Forecast, batch: Batch) -> Tensor:
        """`[runs, WINDOW, n]`. A token that it can name by neither way gets `_NEVER`."""
        slots = self.slots[tokens]
        named = forecast.logprobs.gather(-1, slots.clamp(min=0)).float() + forecast.shares[..., :1]
        copied = torch.where(tokens == batch.hint[..., None], forecast.shares[..., 1:2], _NEVER)
        return torch.logaddexp(named.masked_fill(slots < 0, _NEVER), copied)

    def loss(self, forecast: Forecast, batch: Batch) -> Tensor:
        """The cross-entropy from the model's odds, and how far the forecast state is off."""
        logprobs = self.logprobs_of(batch.likeliest, forecast, batch)
        logprobs = torch.where(logprobs > _NEVER / 2, logprobs, forecast.shares[..., 2:])
        surprise = -((-batch.gaps).softmax(-1) * logprobs).sum(-1)
        wanted = self.standardised(batch.features[:, 1:])
        off = functional.smooth_l1_loss(forecast.features.float(), wanted, reduction="none")
        return ((surprise + _STATE_WEIGHT * off.mean(-1)) * forecast.counts).mean()


def _moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A column that hardly varies is not blown up."""
    deviation = rows.std(0, correction=0)
    return rows.mean(0), deviation.clamp(min=float(deviation.mean()) / 100 + 1e-12)
