"""The public interface. `docs/reference.md` describes it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from dunnock.decoding import request, scoring
from dunnock.decoding.request import Request
from dunnock.decoding.results import Chunk, Completion, Score
from dunnock.decoding.speaker import Prompt
from dunnock.errors import DunnockError, shown
from dunnock.loading import (
    LONGEST_CONTEXT,
    Loaded,
    ModelInfo,
    assemble,
    checked_runtime,
    checked_source,
)
from dunnock.options import Integer, checked
from dunnock.text import Tokenizer
from dunnock.text.tokenizer import checked_ids

__all__ = ["LONGEST_CONTEXT", "Chunk", "Completion", "Model", "Request", "Score", "load"]


def load(
    source: object,
    tokenizer: object = None,
    *,
    code: str | os.PathLike[str] | None = None,
    settings: Mapping[str, object] | None = None,
    bits: int | None = None,
    device: object = "cpu",
    dtype: object = None,
    cache_mb: float | None = None,
    backend: str = "auto",
    threads: int | None = None,
    trust_remote_code: bool = False,
) -> "Model":
    """Opens a file, a folder, a pack, a name on the Hugging Face hub or a `torch.nn.Module`.

    Args:
        tokenizer: A path, a hub name, "bytes", or an object with `encode` and `decode`. By
            default it is looked for near the checkpoint.
        code: What defines the model: "model.py", "model.py:ClassOrFunction" or
            "package.module:ClassOrFunction". It is run.
        settings: Values that the files lack or get wrong, such as `{"context": 256}`.
        bits: 8 or 4 narrows the weights. None or 0 runs them as stored.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto" for a GPU if PyTorch finds one.
        dtype: "bfloat16" or "float16" narrows the products on a GPU. By default, float32.
        cache_mb: The limit of the key/value cache.
        backend: "native", "torch", "numpy" for the slow oracle, or "module" to run PyTorch code as
            it is. "auto" is native on the CPU and torch on a GPU, or else the module.
        threads: By default, one per core that this process may use.
        trust_remote_code: Lets a Hugging Face model run the code that comes with it.
    """
    wanted = checked_source(source, tokenizer, code, settings, trust_remote_code)
    runtime = checked_runtime(backend, threads, bits, cache_mb, device, dtype)
    return Model(assemble(wanted, runtime))


class Model:
    """A loaded model, made by `load`. Several threads may use it at once, and share its batch.

    A prompt is text, or token ids that are fed exactly as given.
    """

    def __init__(self, loaded: Loaded) -> None:
        self._speaker = loaded.speaker
        self._how = loaded.how
        self.tokenizer: Tokenizer = loaded.speaker.tokenizer
        self.info: ModelInfo = loaded.info
        self.backend: str = loaded.backend

    def __repr__(self) -> str:
        return (
            f"<dunnock.Model {self.info.family}, {self.info.parameters:,} parameters, {self._how}>"
        )

    def __reduce__(self) -> NoReturn:
        raise DunnockError(
            "A model cannot be pickled or copied. Call dunnock.load in each process; threads can "
            "share one."
        )

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """The best candidate. Unless they are ranked, it is the one with the highest score."""
        (done,) = request.run_all(self._speaker, self._speaker.tasks([prompt], options))
        return done.result()

    def candidates(self, prompt: Prompt, **options: Any) -> list[Completion]:
        """Samples in order. Beams, and anything that is ranked, come best first."""
        (done,) = request.run_all(self._speaker, self._speaker.tasks([prompt], options))
        return done.candidates()

    def batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """One completion per prompt, in order. Prompt i uses `seed + i`."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise DunnockError(
                f"batch takes a list of prompts, not {shown(prompts)}. For one, use generate."
            )
        tasks = self._speaker.tasks(list(prompts), options)
        return [done.result() for done in request.run_all(self._speaker, tasks)]

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Completion:
        """The assistant's reply to messages that each have a `role` and a `content`."""
        (done,) = request.run_all(self._speaker, [self._speaker.chat_task(messages, options)])
        return done.result()

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Chunk]:
        """The text as it comes. Closing or dropping the iterator cancels the rest."""
        return request.stream(self._streamed(prompt, options))

    def submit(self, prompt: Prompt, **options: Any) -> Request:
        """Joins the running batch and returns at once."""
        return request.submit(self._streamed(prompt, options))

    def logits(self, ids: Sequence[int], prefix: int = 0) -> NDArray[np.float32]:
        """`[len(ids), tokenizer's vocabulary]`. The first `prefix` ids all see each other."""
        tokens = checked_ids(ids, self._speaker.rows)
        two_way = checked("prefix", Integer(0, len(tokens)), prefix)
        return scoring.logits_of(self._speaker, tokens, two_way)

    def score(self, text: Prompt, prompt: Prompt = "") -> Score:
        """The log-probability of each token of `text`, where `generate` would have put it."""
        speaker = self._speaker
        return scoring.score_of(speaker, *speaker.scored_ids(text, prompt))

    def _submit_chat(self, messages: object, options: Mapping[str, object]) -> Request:
        task = self._speaker.chat_task(messages, options)
        return request.submit(Request(self._speaker, task, streamed=True))

    def _streamed(self, prompt: Prompt, options: Mapping[str, object]) -> Request:
        (task,) = self._speaker.tasks([prompt], options)
        return Request(self._speaker, task, streamed=True)
