"""transformers as a peer, and as the float32 reference."""

import functools
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SETTINGS = {"float32": "float32", "bfloat16": "bfloat16"}


@functools.cache
def _model(folder: Path, dtype: str, threads: int) -> Any:
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.generation_config.eos_token_id = None
    return model


def seconds(folder: Path, dtype: str, threads: int, shape: tuple[int, int], new: int) -> float:
    """To continue `[sequences, tokens]` random ids by `new` tokens each, greedily, with a cache."""
    import torch

    model = _model(folder, dtype, threads)
    ids = torch.randint(model.config.vocab_size, shape)
    started = time.perf_counter()
    with torch.inference_mode():
        done = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False
        )
    elapsed = time.perf_counter() - started
    assert done.shape == (shape[0], shape[1] + new)
    return elapsed


def logits(folder: Path, threads: int, ids: list[int]) -> NDArray[np.float32]:
    """`[ids, vocabulary]`"""
    import torch

    with torch.inference_mode():
        return _model(folder, "float32", threads)(torch.tensor([ids])).logits[0].numpy()
