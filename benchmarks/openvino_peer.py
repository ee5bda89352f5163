"""OpenVINO GenAI as a peer, on the GGUF file that llama.cpp runs."""

import functools
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

# Importing OpenVINO reports to Intel. Where this package cannot be imported, it uses a stub.
sys.modules["openvino_telemetry"] = None

SETTINGS = {"paged attention": "PA", "plain attention": "SDPA"}
_IDS = 1000  # prompts use no id above this, so they suit any vocabulary


@functools.cache
def _pipeline(model: Path, attention: str, threads: int) -> Any:
    import openvino_genai

    return openvino_genai.LLMPipeline(
        model, "CPU", INFERENCE_NUM_THREADS=threads, ATTENTION_BACKEND=attention
    )


def seconds(model: Path, attention: str, threads: int, shape: tuple[int, int], new: int) -> float:
    """To continue `[sequences, tokens]` random ids by `new` tokens each, greedily."""
    import openvino

    pipeline = _pipeline(model, attention, threads)
    ids = openvino.Tensor(np.random.default_rng().integers(_IDS, size=shape))
    started = time.perf_counter()
    done = pipeline.generate(ids, max_new_tokens=new, ignore_eos=True, do_sample=False)
    elapsed = time.perf_counter() - started
    assert [len(tokens) for tokens in done.tokens] == [new] * shape[0]
    return elapsed
