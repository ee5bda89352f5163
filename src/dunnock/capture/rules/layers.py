"""Whole layers that PyTorch runs as one op, written out in simpler ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dunnock.capture.refusal import Refusal
from dunnock.capture.rules.call import Call, rewrite

_LONGEST_KERNEL = 128


@rewrite("scaled_dot_product_attention")
def _attention(
    _: Call,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout:
        raise Refusal("drops weights at random even in eval mode; pass it dropout_p=0 there")
    if enable_gqa:
        keys, values = (
            x.repeat_interleave(queries.shape[-3] // x.shape[-3], -3) for x in (keys, values)
        )
    scores = queries @ keys.mT * (queries.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(
            torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf
        )
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ values


@rewrite("convolution")
def _convolution(
    _: Call,
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    __: Sequence[int],
    groups: int,
) -> Tensor:
    taps, rank = kernel.shape[2:], kernel.ndim - 2
    if transposed or taps.numel() > _LONGEST_KERNEL:
        raise Refusal(f"is transposed, or has more than {_LONGEST_KERNEL} taps")
    stride, padding, dilation = (
        list(each) * (rank // len(each)) for each in (stride, padding, dilation)
    )
    windows = functional.pad(x, [length for length in padding[::-1] for _ in range(2)])
    for axis, (count, step, gap) in enumerate(zip(taps, stride, dilation, strict=True)):
        windows = windows.unfold(2 + axis, (count - 1) * gap + 1, step)[..., ::gap]
    places = windows.shape[2 : 2 + rank]
    windows = windows.movedim(1, -1).flatten(1 + rank, -2)  # [batch, *places, taps, channels]
    kernel = kernel.flatten(2)  # [outputs, channels of a group, taps]
    if groups == len(kernel) == x.shape[1]:
        result = (windows * kernel[:, 0].T).sum(-2)
    else:
        inputs = (
            windows.unflatten(-1, (groups, -1))
            .movedim(-2, 0)
            .reshape(groups, -1, kernel[0].numel())
        )
        product = inputs @ kernel.mT.reshape(groups, len(kernel) // groups, -1).mT
        result = product.movedim(0, 1).reshape(len(x), *places, -1)
    return (result if bias is None else result + bias).movedim(-1, 1).contiguous()


@rewrite("avg_pool2d")
def _mean_of_windows(
    _: Call,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    *unusual: Any,
) -> Any:
    if unusual and unusual != (False, True, None)[: len(unusual)]:
        return NotImplemented
    size, stride, padding = (
        list(each) * (2 // len(each)) for each in (size, stride or size, padding)
    )
    padded = functional.pad(x, [length for length in padding[::-1] for _ in range(2)])
    return padded.unfold(-2, size[0], stride[0]).unfold(-2, size[1], stride[1]).mean((-2, -1))


@rewrite("batch_norm")
def _batch_norm(
    _: Call, x: Tensor, gain: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Any:
    if training:
        return NotImplemented
    factor = (variance + rest[1]).rsqrt() * (1 if gain is None else gain)
    offset = (0 if bias is None else bias) - mean * factor
    return (x.movedim(1, -1) * factor + offset).movedim(-1, 1).contiguous()


@rewrite("group_norm")
def _group_norm(
    _: Call,
    x: Tensor,
    groups: int,
    gain: Any = None,
    bias: Any = None,
    epsilon: float = 1e-5,
    *__: Any,
) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    result = functional.layer_norm(grouped, grouped.shape[-1:], eps=epsilon).view(x.shape)
    spread = (-1, *(1,) * (x.ndim - 2))
    result = result if gain is None else result * gain.view(spread)
    return result if bias is None else result + bias.view(spread)


@rewrite("glu")
def _glu(_: Call, x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


def _advanced(kind: str, fed: Tensor, carried: Tensor, state: list[Tensor]) -> list[Tensor]:
    """A cell's next state, given the products of its input and of its hidden state."""
    if kind == "gru":
        width = state[0].shape[-1]
        gates = (fed[..., :-width] + carried[..., :-width]).sigmoid()
        reset, keep = gates.chunk(2, -1)
        new = (fed[..., -width:] + reset * carried[..., -width:]).tanh()
        return [new + keep * (state[0] - new)]
    if kind == "lstm":
        write, keep, new, show = (fed + carried).chunk(4, -1)
        cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
        return [show.sigmoid() * cell.tanh(), cell]
    return [(fed + carried).tanh() if kind == "rnn_tanh" else (fed + carried).relu()]


def _padded(weights: Sequence[Any], count: int) -> list[Any]:
    """With None for the biases that are left out."""
    return [*weights, *[None] * (count - len(weights))]


@rewrite("gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell")
def _cell(op: Call, x: Tensor, state: Any, *weights: Any) -> Any:
    own, hidden, own_bias, hidden_bias = _padded(weights, 4)
    before = [state] if isinstance(state, Tensor) else list(state)
    fed = functional.linear(x, own, own_bias)
    carried = functional.linear(before[0], hidden, hidden_bias)
    after = _advanced(op.name.removesuffix("_cell"), fed, carried, before)
    return tuple(after) if len(after) > 1 else after[0]


@rewrite("gru lstm rnn_tanh rnn_relu")
def _recurrent(op: Call, x: Tensor, state: Any, weights: Any, *settings: Any) -> Any:
    if op.op is not getattr(torch.ops.aten, op.name).input:
        raise Refusal("takes packed sequences")
    has_biases, layers, _, _, bidirectional, batch_first = settings
    if bidirectional:
        raise Refusal("is bidirectional, so a position reads later tokens", leak=True)
    initial = [state] if isinstance(state, Tensor) else list(state)
    time, each, finals = int(batch_first), len(weights) // layers, []
    for layer in range(layers):
        own, hidden, *rest = weights[layer * each : (layer + 1) * each]
        own_bias, hidden_bias, *projection = rest if has_biases else _padded((), 2) + rest
        current, outputs = [part[layer] for part in initial], []
        for fed in functional.linear(x, own, own_bias).unbind(time):
            current = _advanced(
                op.name, fed, functional.linear(current[0], hidden, hidden_bias), current
            )
            if projection:
                current[0] = functional.linear(current[0], projection[0])
            outputs.append(current[0])
        x = torch.stack(outputs, time)
        finals.append(current)
    return x, *(torch.stack(part) for part in zip(*finals, strict=True))
