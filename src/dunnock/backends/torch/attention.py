"""The ops that read earlier positions through the paged cache: attention and shifts."""

import torch
from torch import Tensor
from torch.nn import functional

from dunnock.backends.torch.batching import Appetite
from dunnock.backends.torch.devices import Device
from dunnock.backends.torch.frames import Batch, Frame, Kernel, Sight, fitted
from dunnock.backends.torch.rowwise import elementwise
from dunnock.plan import Plan, Value, ops

_SCORES_HELD = 4  # at once, by a typical scoring and its softmax


def appetite_of(plan: Plan) -> Appetite:
    key_bytes = pair_bytes = 0
    for value in plan.values:
        if isinstance(op := value.op, ops.Attention):
            groups, key_size, value_size, _ = plan.layout.channels[op.channel]
            key_bytes = max(key_bytes, 4 * groups * (key_size + value_size))
            # Fused attention holds only a mask, but PyTorch falls back to scores for odd sizes.
            is_fused = op.scoring is None and key_size == value_size and key_size % 8 == 0
            held = value.shape[0] // groups if is_fused else _SCORES_HELD * value.shape[0]
            pair_bytes = max(pair_bytes, 4 * held)
    return Appetite(key_bytes, pair_bytes)


def attention(op: ops.Attention, value: Value, device: Device, *, may_stay_narrow: bool) -> Kernel:
    """A channel holds each key with its value behind it, so one write and one read serve both.

    The heads that share a key are treated as further queries of one head, so no key is repeated.
    """
    (heads, key_size), (groups, value_size) = value.operands[0].shape, value.operands[2].shape
    is_plain = op.scoring is None and (device.attends_to_views or key_size == value_size)
    mix: _Fused | _Scored = _Fused(op, device) if is_plain else _Scored(op, heads, device)

    def run(frame: Frame, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        batch = frame.batch
        sequences, tokens, _ = batch.shape
        batch.write(op.channel, torch.cat([keys, values], -1))
        sight = batch.sight(op.window)
        cached = batch.read(op.channel, sight.addresses).unflatten(0, (sequences, -1))
        cached = cached.transpose(1, 2)  # [sequences, groups, keys, key_size + value_size]
        poison = None
        if tokens > 1:  # a single token is given no key that it cannot see
            poison = _extracted_poison(cached if is_plain else cached[..., key_size:], sight)
        queries = queries.unflatten(0, (sequences, tokens)).transpose(1, 2)
        mixed = mix(batch, sight, queries.reshape(sequences, groups, -1, key_size), cached)
        mixed = mixed.unflatten(2, (-1, tokens)).permute(0, 3, 1, 2, 4)
        result: Tensor = mixed.reshape(-1, heads, value_size)
        if poison is not None:
            result += poison
        return result if may_stay_narrow else result.float()

    return run


def _extracted_poison(cached: Tensor, sight: Sight) -> Tensor:
    """Zeroes what is not finite, and gives `[rows, 1, 1]`: NaN for a row that sees any, or else 0.

    A mask would not hide it from earlier rows, whose pages other requests may come to share.
    """
    by_key = cached.sum((1, 3), dtype=torch.float32).mul_(0)
    cached.nan_to_num_(0, 0, 0)
    return torch.where(sight.seen[:, 0], by_key[:, None], 0).sum(-1).view(-1, 1, 1)


class _Fused:
    def __init__(self, op: ops.Attention, device: Device) -> None:
        self._op, self._dtype, self._takes_views = op, device.dtype, device.attends_to_views

    def __call__(self, batch: Batch, sight: Sight, queries: Tensor, cached: Tensor) -> Tensor:
        dtype = self._dtype if cached.dtype == self._dtype else torch.float32
        size, sharing = queries.shape[-1], queries.shape[2] // batch.shape.tokens

        def additive_mask() -> Tensor:
            """Given booleans, PyTorch would make this anew in each layer."""
            mask = torch.zeros(sight.seen.shape, dtype=dtype, device=queries.device)
            return mask.masked_fill_(~sight.seen, -torch.inf).repeat(1, 1, sharing, 1)

        mask = batch.once(("mask", self._op.window, sharing, dtype), additive_mask)
        queries, cached = fitted(queries, dtype), cached.to(dtype)
        keys, values = cached[..., :size], cached[..., size:]
        if not self._takes_views:
            keys, values = keys.contiguous(), values.contiguous()
        # A slice of a wider row may lack the alignment that CUDA's kernels assume.
        if not queries.is_contiguous() or queries.storage_offset() or queries.stride(0) % 8:
            queries = queries.clone(memory_format=torch.contiguous_format)
        return functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=self._op.scale
        )


class _Scored:
    """Every score is written out, in float32."""

    def __init__(self, op: ops.Attention, heads: int, device: Device) -> None:
        self._scale, self._heads = op.scale, heads
        self._scoring = scoring = op.scoring or ops.Scoring(ops.Map(()))
        self._score = elementwise(scoring.map)
        self._tables = [device.tensor(table) for table in scoring.tables]
        self._sinks = None if scoring.sinks is None else device.tensor(scoring.sinks)

    def __call__(self, batch: Batch, sight: Sight, queries: Tensor, cached: Tensor) -> Tensor:
        sequences, groups, _, key_size = queries.shape
        size, cached = key_size - self._scoring.terms, cached.float()
        by_head = sequences, self._heads, batch.shape.tokens, -1
        product = (queries[..., :size] * self._scale) @ cached[..., :size].transpose(2, 3)
        operands = [product.view(by_head)]  # each broadcasts to [sequences, heads, tokens, keys]
        if size < key_size:
            operands += queries[..., size:].reshape(by_head).split(1, -1)
            terms = cached[:, :, None, :, size:key_size]
            terms = terms.expand(-1, -1, self._heads // groups, -1, -1).flatten(1, 2)
            operands += terms.transpose(2, 3).split(1, 2)
        operands += [_entries(table, batch.positions, sight.positions) for table in self._tables]
        scores = self._score(operands).expand_as(operands[0])
        weights = scores.masked_fill(~sight.seen, -torch.inf if self._scoring.softmax else 0)
        if self._sinks is not None and self._scoring.softmax:
            sinks = self._sinks[:, None, None].expand(*by_head[:3], 1)
            weights = torch.cat([weights, sinks], -1).softmax(-1)[..., :-1]
        elif self._scoring.softmax:
            weights = weights.softmax(-1)
        return weights.reshape(product.shape) @ cached[..., key_size:]


def _entries(table: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """`[sequences, heads or 1, tokens, keys]`, given the positions of both."""
    queries, keys, last = queries[:, :, None], keys[:, None], table.shape[-1] - 1
    if table.dim() == 2:
        indices = (queries - keys).clamp(0, last)
    else:
        indices = queries * (last + 1) + keys.clamp(max=last)
    entries = table.flatten(1).index_select(1, indices.flatten())
    return entries.view(-1, *indices.shape).transpose(0, 1)


def remembering(channel: int) -> Kernel:
    """Writes a value for its shifts. Its result serves only to put them after it."""

    def run(frame: Frame, x: Tensor) -> Tensor:
        frame.batch.write(channel, x.reshape(frame.rows, 1, -1))
        return x

    return run


def shift(op: ops.Shift, value: Value) -> Kernel:
    shape, is_integer = value.shape, value.is_integer

    def run(frame: Frame, _: Tensor) -> Tensor:
        batch = frame.batch
        earlier = batch.read(op.channel, batch.earlier(op.distance))
        if is_integer:
            too_early = batch.positions.view(-1, 1, 1) < op.distance
            earlier = earlier.long().masked_fill_(too_early, -1)
        return earlier.view(-1, *shape)

    return run
