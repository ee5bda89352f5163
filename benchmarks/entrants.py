"""Dunnock and its peers on one published model. Each is loaded on first use, and only once."""

import contextlib
import functools
import importlib.metadata
import multiprocessing
import os
import platform
import re
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import openvino_peer
import transformers_peer
from contest import Measure, Rival

import dunnock
from dunnock.isa import chosen_isa
from dunnock.tools.bench import Workloads

PEERS = ("llama.cpp", "openvino", "transformers")
_SLOW_PEER_ROUNDS = 2
_AVX2_LIMITS = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",  # or OpenVINO asks oneDNN for kernels that it may not give
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


class Width(NamedTuple):
    bits: int
    name: str
    gguf: str  # llama.cpp's nearest format


STORED, EIGHT, FOUR = (
    Width(0, "as stored", "F16"),
    Width(8, "8 bits", "Q8_0"),
    Width(4, "4 bits", "Q4_0"),
)


class Work(NamedTuple):
    """Random prompts to continue. Prefill asks for one new token, and counts the prompt's."""

    sequences: int
    prompt: int
    new: int

    @property
    def counted(self) -> int:
        return self.sequences * max(self.prompt, self.new)


@dataclass
class Entrants:
    source: str
    threads: int
    rounds: int
    tokens: int  # that a decoding row generates
    peers: Collection[str]
    text: Path | None
    stream_mixer: Path | None
    head: Path | None
    cleanup: contextlib.ExitStack
    versions: dict[str, str] = field(default_factory=dict)  # of the peers that have been used
    _models: dict[Width, dunnock.Model] = field(default_factory=dict)
    _processes: dict[str, ProcessPoolExecutor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.isa = chosen_isa().name
        self._avx2_only = os.environ.get("DUNNOCK_ISA", "").startswith("avx2")
        if self._avx2_only:
            os.environ.update(_AVX2_LIMITS)

    def conditions(self) -> dict[str, str]:
        return {
            "Model": self.source,
            "CPU": _processor(),
            "Instruction set": self.isa + (", for the peers too" if self._avx2_only else ""),
            "Threads": str(self.threads),
            "Rounds": str(self.rounds),
            "Tokens decoded": str(self.tokens),
            **self.versions,
        }

    def model(self, width: Width) -> dunnock.Model:
        if width not in self._models:
            model = dunnock.load(self.source, bits=width.bits, threads=self.threads)
            self._models[width] = with_cache_touched(model)
        return self._models[width]

    def workloads(self, width: Width) -> Workloads:
        return Workloads(self.model(width))

    @functools.cached_property
    def folder(self) -> Path:
        loaded = next(iter(self._models.values()), None) or self.model(STORED)
        return Path(loaded.info.file).parent

    def use_empty_cache(self) -> None:
        """For the rest of the run, so that later rows gain from what is prepared there."""
        os.environ["DUNNOCK_CACHE_DIR"] = self.cleanup.enter_context(tempfile.TemporaryDirectory())

    def llama_cpp(self, threads: int | None = None) -> llama_cpp.LlamaCpp:
        self.versions["llama.cpp"] = f"from llama-cpp-python {llama_cpp.VERSION}"
        return llama_cpp.LlamaCpp(threads or self.threads, avx2_only=self._avx2_only)

    def gguf(self, width: Width) -> Path:
        return self.llama_cpp().converted(self.folder, width.gguf)

    # Each of these gives one rival, or none if that peer is left out of the run.

    def llama(
        self, width: Width, measure: Callable[..., float], target: float | None, **work: object
    ) -> list[Rival]:
        """`measure` is a method of `LlamaCpp`."""
        if "llama.cpp" not in self.peers:
            return []
        peer = self.llama_cpp()
        settings = peer.settings(partial(measure, peer), self.gguf(width), **work)
        return [Rival(f"llama.cpp {width.gguf}", settings, target)]

    def openvino(self, work: Work, target: float | None = None) -> list[Rival]:
        if "openvino" not in self.peers:
            return []
        settings = self._warmed("openvino-genai", openvino_peer, self.gguf(EIGHT), work)
        rounds = None if target else _SLOW_PEER_ROUNDS
        return [Rival(f"OpenVINO {EIGHT.gguf}", settings, target, rounds)]

    def transformers(self, work: Work) -> list[Rival]:
        if "transformers" not in self.peers:
            return []
        settings = self._warmed("transformers", transformers_peer, self.folder, work)
        return [Rival("transformers", settings, most_rounds=_SLOW_PEER_ROUNDS)]

    def apart(self, package: str, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls it in that package's own process, so that its threads never meet another's."""
        if package not in self._processes:
            try:
                self.versions[package] = importlib.metadata.version(package)
            except importlib.metadata.PackageNotFoundError:
                raise SystemExit(f"Install {package}, or leave it out with --peers.") from None
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._processes[package] = self.cleanup.enter_context(pool)
        return self._processes[package].submit(function, *arguments).result()

    def _warmed(self, package: str, peer: Any, model: Path, work: Work) -> dict[str, Measure]:
        def speed(setting: str, new: int = work.new) -> float:
            arguments = (model, setting, self.threads, (work.sequences, work.prompt), new)
            return work.counted / self.apart(package, peer.seconds, *arguments)

        for setting in peer.SETTINGS.values():  # both prepare kernels for each shape that is new
            speed(setting, min(work.new, 2))
        return {name: partial(speed, setting) for name, setting in peer.SETTINGS.items()}


def with_cache_touched(model: dunnock.Model) -> dunnock.Model:
    """llama.cpp clears its cache before its clock starts. Ours takes memory as it is used."""
    workloads, pages = Workloads(model), model._speaker.scheduler.pool._users
    held = -1
    while len(pages) > held:
        held = len(pages)
        workloads.prefill(min(model.info.context, 512))
    return model


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
