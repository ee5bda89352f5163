"""Echo, an architecture that Dunnock has never seen. `train.py`, beside this file, trains it.

It has no positions. Each head files a value under a blend of what came just before it, so one
layer can answer "what followed this last time?", and each head forgets at a rate of its own.
This is plain PyTorch for a whole text, with no cache and no loop: Dunnock works those out.
"""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.RMSNorm(width)
        self.blend = nn.Conv1d(width, width, kernel_size=4, groups=width)
        self.ports = nn.Linear(width, 3 * width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.forgetting = nn.Parameter(torch.linspace(-6, 0, heads).view(heads, 1, 1))
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        now = self.norm(x)
        lately = self.blend(F.pad(now.transpose(1, 2), (3, 0))).transpose(1, 2)
        query, value, gate = self.ports(now).chunk(3, dim=-1)
        q, k, v = (
            port.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for port in (query, self.key(lately), value)
        )
        places = torch.arange(x.shape[1])
        age = places[:, None] - places
        fading = (-self.forgetting.exp() * age).masked_fill(age < 0, -torch.inf)
        echo = F.scaled_dot_product_attention(q, k, v, attn_mask=fading)
        x = x + lately + self.out(echo.transpose(1, 2).flatten(2) * gate.sigmoid())
        return x + self.mlp(x)


class Echo(nn.Module):
    def __init__(self, vocab_size, context, width, heads, layers):
        super().__init__()
        self.context = context
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, vocab_size))

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids)))
