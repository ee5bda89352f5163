"""Changes to packs and draft heads, with a checksum to match."""

import dataclasses
import json

import numpy as np

from dunnock.checkpoints.safetensors import read_safetensors
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.store import container
from fuzz.mutating import FLOATS, NUMBERS, change, changed_json, like, scrambled

_FACTS = {"family": "sample", "file": "", "step": 1, "loss": 1.5, "settings": {}, "parameters": 1}
_DEFAULTS = {"stop_tokens": [], "template": "{prompt}", "top_k": 3, "overflow": "slide"}


def with_facts(stored):
    """All that `load` wants of a pack."""
    facts = {**stored.facts, **_FACTS, "assumptions": [], "defaults": _DEFAULTS}
    return dataclasses.replace(stored, facts=facts)


def rewrite(path, edit):
    """`edit` changes the manifest and the tensors in place."""
    tensors = {name: each.read() for name, each in read_safetensors(WeightFile(path)).items()}
    manifest = json.loads(tensors.pop("manifest").tobytes())
    del tensors["checksum"]
    edit(manifest, tensors)
    container.write(path, manifest, {n: container.entry_of(each) for n, each in tensors.items()})


def change_anything(manifest, tensors, random):
    roll = random.random()
    plan = random.choice([manifest, manifest.get("draft_head", manifest)])
    plan = plan.get("plan") or manifest["draft_head"]["plan"]
    if roll < 0.2:
        name = random.choice(list(tensors))
        tensors[name] = _changed_tensor(tensors[name], random)
    elif roll < 0.5:
        _change_value(plan["values"], len(manifest["ops"]), random)
    elif roll < 0.7:
        change(random.choice([each for each in manifest["ops"] if len(each) > 1]), random)
    else:
        parts = [manifest, manifest["matrices"], manifest.get("facts"), manifest.get("draft_head")]
        scalars = {name: each for name, each in manifest.items() if isinstance(each, int)}
        change(random.choice([*filter(None, parts), scalars]), random)
        manifest |= scalars


def change_tokenizer(manifest, tensors, random):
    record = manifest["tokenizer"]
    content = tensors[record["content"]].tobytes()
    if random.random() < 0.4:
        change(record, random)
    else:
        mutate = changed_json if content[:1] in b"[{" else scrambled
        tensors[record["content"]] = np.frombuffer(mutate(content, random), np.uint8)


def _change_value(values, ops, random):
    at = random.randrange(1, len(values))
    value, roll = values[at], random.random()
    _, operands, shape = value
    if roll < 0.5 and operands:  # one of the same shape passes most checks
        which = random.randrange(len(operands))
        peers = [n for n in range(at) if values[n][2] == values[operands[which]][2]]
        operands[which] = random.choice(random.choice([peers, peers, range(at)]))
    elif roll < 0.7:
        value[0] = random.randrange(ops)
    elif roll < 0.85 and shape:  # every length that was alike stays alike
        old = random.choice(shape)
        new = like(old, random)
        for each in values:
            each[2] = [new if length == old else length for length in each[2]]
    else:
        shape.insert(random.randint(0, len(shape)), random.choice([1, 1, *NUMBERS]))


def _changed_tensor(tensor, random):
    roll = random.random()
    if roll < 0.3 and tensor.ndim:
        return random.choice([tensor[:0], tensor[1:], tensor.T, tensor[None], tensor.ravel()])
    if roll < 0.6 and tensor.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.full(tensor.shape, random.choice(FLOATS)).astype(tensor.dtype)
    return np.frombuffer(random.randbytes(tensor.nbytes), tensor.dtype).reshape(tensor.shape)
