"""What some tests need from outside the repository. Without it they skip; in CI, they fail."""

import os
import platform
from pathlib import Path

import pytest

from dunnock import _native

SHARED = Path(__file__).resolve().parents[3] / "shared"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
ON_ARM = platform.machine() in ("aarch64", "arm64")
INSTRUCTION_SETS = ["generic", "neon"] if ON_ARM else ["generic", "avx2", "avx512"]


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def shared(relative):
    if not SHARED.exists():  # it is no part of the repository, so not even CI can count on it
        pytest.skip("needs the reference files in ../shared")
    if not (SHARED / relative).exists():
        unavailable(f"needs the reference file ../shared/{relative}")
    return SHARED / relative


def hub_folder(name):
    from dunnock import DunnockError
    from dunnock.checkpoints import hub

    try:
        return hub.model_folder(name, with_tokenizer=True)
    except DunnockError:
        return unavailable(f"needs {name} from the Hugging Face hub")


def runnable(instruction_set):
    """The set itself if this CPU has it, and otherwise its emulation."""
    for name in (instruction_set, f"{instruction_set}-emulated"):
        if name in _native.instruction_sets():
            return name
    emulation = "" if ON_ARM else ", or SIMDe when the core is built"
    return unavailable(f"needs a CPU with {instruction_set}{emulation}")
