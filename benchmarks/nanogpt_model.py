"""A model file to capture. Its tensors have nanoGPT's names, so the family reads them too."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass
class Config:
    vocab_size: int
    block_size: int
    n_layer: int
    n_head: int
    n_embd: int
    bias: bool
    fused: bool = True  # whether attention is PyTorch's own op, or written out


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, bias = config.n_embd, config.bias
        self.config = config
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, bias=bias) for _ in range(2))
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(width, 3 * width, bias), "c_proj": nn.Linear(width, width, bias)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, 4 * width, bias), "c_proj": nn.Linear(4 * width, width, bias)}
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        ports = self.attn.c_attn(self.ln_1(x)).unflatten(-1, (3, self.config.n_head, -1))
        q, k, v = ports.permute(2, 0, 3, 1, 4)  # each [batch, heads, positions, size]
        if self.config.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            mixed = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(later, -torch.inf).softmax(-1) @ v
        x = x + self.attn.c_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp.c_proj(functional.gelu(self.mlp.c_fc(self.ln_2(x))))


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.transformer = nn.Module()
        self.transformer.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.transformer.wpe = nn.Embedding(config.block_size, config.n_embd)
        self.transformer.h = nn.Sequential(*(Layer(config) for _ in range(config.n_layer)))
        self.transformer.ln_f = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, ids: torch.Tensor, last_only: bool = False) -> torch.Tensor:
        parts = self.transformer
        x = parts.h(parts.wte(ids) + parts.wpe.weight[: ids.shape[1]])
        return self.lm_head(parts.ln_f(x[:, -1:] if last_only else x))
