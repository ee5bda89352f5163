"""Tiny models on disk: random ones saved by transformers, and ones with chosen logits."""

import json
import struct

import numpy as np
import safetensors.numpy

TINY = {
    "vocab_size": 256,
    "hidden_size": 72,
    "intermediate_size": 172,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
    "bos_token_id": 1,
    "eos_token_id": None,
}
TINY_GPT2 = {
    "vocab_size": 256,
    "n_embd": 78,
    "n_layer": 2,
    "n_head": 3,
    "n_positions": 160,
    "bos_token_id": 1,
    "eos_token_id": None,
}


def save_random(folder, model_type="llama", *, dtype="float32", save=None, **config):
    """Saves a model, and returns the float32 one that transformers loads from those files."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    settings = (TINY_GPT2 if model_type == "gpt2" else TINY) | config
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **settings)
    )
    # The usual initial values leave gains at 1, biases at 0 and attention nearly uniform, where a
    # wrong formula would not show.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=1.5 / min(parameter.shape) ** 0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **(save or {}))
    return reference(folder)


def reference(source):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def reference_logits(model, ids, **inputs):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids]), **inputs).logits[0].numpy()


def reference_greedy(model, ids, count, context=None):
    """Recomputes everything for each token, cropping to `context` as training scripts do."""
    ids = list(ids)
    for _ in range(count):
        ids.append(int(reference_logits(model, ids[-(context or len(ids)) :])[-1].argmax()))
    return ids[-count:]


def random_ids(count, vocabulary=256, seed=0):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def save_chain(folder, successors, vocabulary=256, **config):
    """A Llama whose logits depend on the last token alone: `{token: {next token: logit}}`.

    Other next tokens get -50. The key None stands for every token that is not listed.
    """
    states = [None, *(token for token in successors if token is not None)]
    width = 2 * len(states)
    embedding = np.zeros((vocabulary, width), np.float32)
    embedding[:, 0] = 1
    head = np.full((vocabulary, width), -50, np.float32)
    for column, token in enumerate(states):
        if token is not None:
            embedding[token] = np.eye(width)[column]
        for successor, logit in successors.get(token, {}).items():
            head[successor, column] = logit
    square, layer = np.zeros((width, width), np.float32), "model.layers.0"
    tensors = {
        "model.embed_tokens.weight": embedding,
        "lm_head.weight": head,
        "model.norm.weight": np.full(width, width**-0.5, np.float32),
        f"{layer}.input_layernorm.weight": square[0],
        f"{layer}.post_attention_layernorm.weight": square[0],
        **{f"{layer}.self_attn.{port}_proj.weight": square for port in "qkvo"},
        **{f"{layer}.mlp.{part}_proj.weight": square for part in ("gate", "up", "down")},
    }
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    settings = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "rms_norm_eps": 0,
    }
    (folder / "config.json").write_text(json.dumps(settings | config))
    return folder


def save_recital(folder, tokens, vocabulary=256, **config):
    """A model that answers anything with these distinct tokens, over and over."""
    steps = {before: {after: 50} for before, after in zip([None, *tokens], tokens, strict=False)}
    return save_chain(folder, steps, vocabulary, **config)


def llama2c_bytes(model, *, version=0, group=4):
    """A transformers Llama in llama2.c's format."""
    config, state = model.config, {k: v.numpy() for k, v in model.state_dict().items()}
    head_size = config.head_dim

    def layers(name):
        found = [state[f"model.layers.{n}.{name}.weight"] for n in range(config.num_hidden_layers)]
        if name[-6:] in ("q_proj", "k_proj"):  # halves of a head become adjacent pairs
            return [w.reshape(-1, 2, head_size // 2, w.shape[1]).swapaxes(1, 2) for w in found]
        return found

    def matrix(weights):
        if version < 2:
            return weights.tobytes()
        groups = weights.reshape(-1, group)
        scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
        return np.rint(groups / scales).astype(np.int8).tobytes() + scales.tobytes()

    attention = [w for port in "qkvo" for w in layers(f"self_attn.{port}_proj")]
    mlp = [w for part in ("gate", "down", "up") for w in layers(f"mlp.{part}_proj")]
    first, second = layers("input_layernorm"), layers("post_attention_layernorm")
    embedding, last = state["model.embed_tokens.weight"], state["model.norm.weight"]
    tied, context = config.tie_word_embeddings, config.max_position_embeddings
    head = [] if tied else [state["lm_head.weight"]]
    sizes = [config.hidden_size, config.intermediate_size, config.num_hidden_layers]
    sizes += [config.num_attention_heads, config.num_key_value_heads, config.vocab_size, context]
    if version == 0:
        sizes[5] *= 1 if tied else -1
        tables = np.zeros(context * head_size, np.float32)
        parts = [embedding, *first, *attention, *second, *mlp, last, tables, *head]
        return struct.pack("<7i", *sizes) + b"".join(map(matrix, parts))
    header = struct.pack("<Ii7iBi", 0x616B3432, version, *sizes, tied, group * (version == 2))
    norms = b"".join(each.tobytes() for each in [*first, *second, last])
    matrices = b"".join(map(matrix, [embedding, *attention, *mlp, *head]))
    return header.ljust(256, b"\0") + norms + matrices


def mean_kl(reference_logits, logits):
    def log_softmax(rows):
        shifted = rows.astype(np.float64) - rows.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    exact, other = log_softmax(reference_logits), log_softmax(logits)
    return float((np.exp(exact) * (exact - other)).sum(axis=1).mean())
