"""The sampling loop of a home-made PyTorch script."""

import time
from collections.abc import Callable

import torch


@torch.inference_mode()
def own_loop(next_logits: Callable[[list[int]], torch.Tensor], tokens: int) -> float:
    """Tokens a second, at Dunnock's default temperature and top-k."""
    ids, started = [0], time.perf_counter()
    for _ in range(tokens):
        best, candidates = next_logits(ids).topk(50)
        ids.append(int(candidates[torch.multinomial((best / 0.8).softmax(-1), 1)]))
    return tokens / (time.perf_counter() - started)
