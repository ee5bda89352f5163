"""Home-trained families in plain PyTorch, written from their descriptions, at any size.

Each `Original` makes its weights up as its forward pass first asks for them.
"""

import functools
import json
import math
import pickle

import numpy as np
import torch
from torch.nn import functional

EPSILON = torch.finfo(torch.float32).eps


class Original:
    def __init__(self, forward, **config):
        self.state, self._forward, self.config = {}, forward, config
        self._random = torch.Generator().manual_seed(0)
        self.logits([0, 1])

    def __call__(self, name, *shape, mean=0.0, spread=None):
        if name not in self.state:
            spread = spread or (shape[-1] ** -0.5 if len(shape) > 1 else 0.3)
            self.state[name] = mean + spread * torch.randn(shape, generator=self._random)
        return self.state[name].float()

    def linear(self, x, name, rows, bias=False):
        y = x @ self(f"{name}.weight", rows, x.shape[-1]).T
        return y + self(f"{name}.bias", rows) if bias else y

    def layer_norm(self, x, name, bias=True):
        size = x.shape[-1]
        shift = self(f"{name}.bias", size) if bias else None
        return functional.layer_norm(x, [size], self(f"{name}.weight", size, mean=1), shift)

    def logits(self, ids):
        return self._forward(self, torch.tensor(ids), **self.config).numpy()


def attend(q, k, v, earlier=math.inf, scale=None):
    """Each is [tokens, heads, size]. A token sees itself and that many earlier ones."""
    back = torch.arange(len(q))[:, None] - torch.arange(len(q))
    ports = (each.transpose(0, 1) for each in (q, k, v))
    seen = (back >= 0) & (back <= earlier)
    mixed = functional.scaled_dot_product_attention(*ports, seen, scale=scale, enable_gqa=True)
    return mixed.transpose(0, 1)


def angles(x, base):
    size = x.shape[-1]
    return torch.arange(len(x))[:, None, None] * base ** (-torch.arange(0, size, 2) / size)


def experts(w, u, name, count, k, bias):
    width = u.shape[-1]
    scores, chosen = w.linear(u, f"{name}.router.w_g", count).topk(k)
    inner = torch.einsum("td,edh->eth", u, w(f"{name}.experts.c_fc", count, width, 4 * width))
    inner = functional.gelu(
        inner + (w(f"{name}.experts.fc_bias", count, 1, 4 * width) if bias else 0)
    )
    each = inner @ w(f"{name}.experts.c_proj", count, 4 * width, width)
    each = each + (w(f"{name}.experts.proj_bias", count, 1, width) if bias else 0)
    return (each[chosen, torch.arange(len(u))[:, None]] * scores.softmax(-1)[..., None]).sum(1)


def nanogpt(
    w, ids, *, n_embd, n_head, n_layer, vocab_size, block_size, bias, n_exp=1, top_k=1, stride=1
):
    table = w.state["lm_head.weight"] = w("transformer.wte.weight", vocab_size, n_embd)
    x = table[ids] + w("transformer.wpe.weight", block_size, n_embd)[: len(ids)]
    for layer in range(n_layer):
        name = f"transformer.h.{layer}"
        ports = w.linear(
            w.layer_norm(x, f"{name}.ln_1", bias), f"{name}.attn.c_attn", 3 * n_embd, bias
        )
        mixed = attend(*ports.view(len(ids), 3, n_head, -1).unbind(1)).flatten(1)
        x = x + w.linear(mixed, f"{name}.attn.c_proj", n_embd, bias)
        u = w.layer_norm(x, f"{name}.ln_2", bias)
        if n_exp > 1 and layer % stride == 0:
            x = x + experts(w, u, f"{name}.mlp", n_exp, top_k, bias)
        else:
            inner = functional.gelu(w.linear(u, f"{name}.mlp.c_fc", 4 * n_embd, bias))
            x = x + w.linear(inner, f"{name}.mlp.c_proj", n_embd, bias)
    return w.layer_norm(x, "transformer.ln_f", bias) @ table.T


def nanochat(w, ids, *, parts, base=1e4, cap=15, sharpen=1, gate=(32, 2), short=None, **config):
    width, heads, layers, vocabulary = (
        config[k] for k in ("n_embd", "n_head", "n_layer", "vocab_size")
    )
    groups, rows = config["n_kv_head"], -(-vocabulary // 64) * 64
    size, pattern = width // heads, config.get("window_pattern", "L")

    def norm(x):
        return functional.rms_norm(x, x.shape[-1:], eps=EPSILON)

    def turn(x):
        (a, b), angle = x.chunk(2, -1), angles(x, base)
        return torch.cat([a * angle.cos() + b * angle.sin(), b * angle.cos() - a * angle.sin()], -1)

    x = norm(w("transformer.wte.weight", rows, width)[ids])
    if "smear" in parts:
        amount = w("smear_lambda", 1, mean=1) * w.linear(x[:, :24], "smear_gate", 1).sigmoid()
        x = x + amount * functional.pad(x, (0, 0, 1, -1))
    first, outputs = x, []
    for layer in range(layers):
        name = f"transformer.h.{layer}"
        if "lambdas" in parts:
            x = (
                w("resid_lambdas", layers, mean=1)[layer] * x
                + w("x0_lambdas", layers)[layer] * first
            )
        if "bigram" in parts:
            spare = 5 * vocabulary - 1
            pairs = torch.cat([torch.tensor([spare]), (36313 * ids[1:] ^ 27191 * ids[:-1]) % spare])
            bigram = w("bigram_embed.embed.weight", spare + 1, width, spread=1)[pairs]
            x = x + w("bigram_lambdas", layers)[layer] * bigram
        u = norm(x)
        q, k, v = (
            w.linear(u, f"{name}.attn.c_{port}", n * size).view(len(ids), n, size)
            for port, n in zip("qkv", (heads, groups, groups), strict=True)
        )
        if "values" in parts and layer % 2 == (layers - 1) % 2:
            amount = gate[1] * w.linear(u[:, : gate[0]], f"{name}.attn.ve_gate", groups).sigmoid()
            v = v + amount[..., None] * w(f"value_embeds.{layer}.weight", rows, groups * size)[
                ids
            ].view_as(v)
        is_short = pattern[layer % len(pattern)] == "S" and layer < layers - 1
        mixed = attend(
            norm(turn(q)) * sharpen, norm(turn(k)) * sharpen, v, short if is_short else math.inf
        )
        x = x + w.linear(mixed.flatten(1), f"{name}.attn.c_proj", width)
        if "experts" in parts and layer % 2 == 0:
            x = x + experts(w, norm(x), f"{name}.mlp", 8, 2, False)
        else:
            inner = w.linear(norm(x), f"{name}.mlp.c_fc", 4 * width)
            inner = functional.gelu(inner) if "experts" in parts else inner.relu().square()
            x = x + w.linear(inner, f"{name}.mlp.c_proj", width)
        outputs.append(x)
    if "smear" in parts:
        x = x - w("backout_lambda", 1) * outputs[layers // 2]
    return cap * (w.linear(norm(x), "lm_head", rows)[:, :vocabulary] / cap).tanh()


def bitnet(w, ids, *, variant, exported, heads=2, final_norm=None, sizes=(11, 40, 67, 256, 64)):
    layers, width, hidden, vocabulary, context = sizes  # by name, layer 10 sorts before layer 2

    def linear(x, name, rows):
        weights = w(f"{name}.weight", rows, x.shape[-1])
        if not exported:
            return x @ weights.T
        scale, peak = weights.abs().mean(), x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
        return (x / peak * 127).round() * peak / 127 @ (scale * trits(weights)).T

    def learned(name, initial, *shape):
        stored = w(name, *shape, mean=initial)
        return torch.full(shape, float(initial)) if exported else stored

    def norm(x, name):
        if final_norm == "layer":
            return w.layer_norm(x, name, bias=False)
        return functional.rms_norm(x, [width], w(f"{name}.weight", width, mean=1), EPSILON)

    def turn(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles(x, 1e8))).flatten(2)

    table = w("transformer.wte.weight", vocabulary, width)
    x = table[ids] + w("transformer.wpe.weight", context, width)[: len(ids)]
    normed = {"A": "", "B": "qk", "C": "qkv", "D": "qkv", "E": "qk"}[variant]
    for layer in range(layers):
        name = f"transformer.h.{layer}"
        plain = linear(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn", 3 * width)
        ports = dict(zip("qkv", plain.view(len(ids), 3, heads, -1).unbind(1), strict=True))
        own_value = ports["v"]
        for port in normed:
            gain = learned(f"{name}.attn.{port}_norm.weight", 1, width // heads)
            ports[port] = functional.rms_norm(ports[port], gain.shape, gain, EPSILON)
        mixed = attend(turn(ports["q"]), turn(ports["k"]), ports["v"])
        if variant in "DE":
            mixed = mixed + learned(f"{name}.attn.logit_alpha", -2).sigmoid() * own_value
        x = x + linear(mixed.flatten(1), f"{name}.attn.c_proj", width)
        z, value = linear(norm(x, f"{name}.ln_2"), f"{name}.mlp.gate_value_proj", 2 * hidden).chunk(
            2, -1
        )
        a, b = (learned(f"{name}.mlp.silu.{n}", 1, 1) if variant == "E" else 0 for n in "ab")
        x = x + linear(
            z.sigmoid() * (z + a * (b * z).sin()) * value, f"{name}.mlp.linear_out", width
        )
    return (norm(x, "transformer.ln_f") if final_norm else x) @ table.T


def trits(weights):
    return (weights / weights.abs().mean()).clamp(-1, 1).round()


def save_base3(original, path):
    """Also rounds the original's own high-precision tensors, as the export does."""
    meta, blob = {"weight_order": [], "scales": {}, "high_prec": {}}, b""
    for name, tensor in sorted(original.state.items()):
        if any(mark in name for mark in ("wte", "wpe", "ln_")):
            meta["high_prec"][name] = original.state[name] = tensor.half()
        elif name.endswith("weight"):
            meta["weight_order"].append((name, tensor.shape))
            meta["scales"][name] = tensor.abs().mean().item()
            digits = np.pad(trits(tensor).flatten().numpy() + 1, (0, -tensor.numel() % 5))
            blob += (digits.reshape(-1, 5) @ 3 ** np.arange(5)).astype(np.uint8).tobytes()
    path.write_bytes(blob)
    torch.save(meta, f"{path}.meta")
    return path


def qa(w, ids, *, names, residual, table_shape, width=30, heads=3):
    attention, norms, mlp, table_name = names
    position, pair = torch.arange(table_shape[-2])[:, None], torch.arange(0, width, 2)
    waves = position / 10000 ** (pair / width)
    table = torch.stack([waves.sin(), waves.cos()], -1).flatten(1)
    if table_name:
        w.state[f"pos_encoder.{table_name}"] = table.view(table_shape)
    w.state["causal_mask"] = mask = torch.ones(len(table), len(table), dtype=torch.bool).triu(1)
    x = w("embedding.weight", 256, width, spread=1)[ids] + table[: len(ids)]
    for layer in range(2):
        name = f"layers.{layer}"
        module = torch.nn.MultiheadAttention(width, heads).requires_grad_(False)
        shapes = module.state_dict().items()
        module.load_state_dict({k: w(f"{name}.{attention}.{k}", *v.shape) for k, v in shapes})
        u = w.layer_norm(x, f"{name}.{norms[0]}")
        x = x + module(u, u, u, attn_mask=mask[: len(ids), : len(ids)])[0]
        u = w.layer_norm(x, f"{name}.{norms[-1]}")
        inner = functional.gelu(w.linear(u, f"{name}.{mlp}.0", 4 * width, True))
        x = (x if residual == "P" else u) + w.linear(inner, f"{name}.{mlp}.2", width, True)
    return w.linear(x, "fc_out", 256, True)


NANOGPT = {
    "n_embd": 36,
    "n_head": 3,
    "n_layer": 2,
    "vocab_size": 256,
    "block_size": 64,
    "bias": True,
}


@functools.cache
def tiny_nanogpt():
    """Shared between tests, which must not change it."""
    return Original(nanogpt, **NANOGPT)


def save_nanogpt(path, original=None, **entries):
    original = original or tiny_nanogpt()
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": original.state, "model_args": original.config} | entries, path)
    return path


def save_nanochat(folder, original, step=1):
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        k: v
        for k, v in original.config.items()
        if k.startswith(("n_", "vocab", "seq", "win", "b", "top"))
    }
    config.pop("base", None)
    torch.save(original.state, folder / f"model_{step:06d}.pt")
    (folder / f"meta_{step:06d}.json").write_text(
        json.dumps({"step": step, "model_config": config})
    )
    return folder


def save_meta(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps({"itos": dict(enumerate(entries)), "vocab_size": len(entries)}))
    return path
