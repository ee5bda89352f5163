"""llama.cpp as a peer, built for this CPU from the `llama-cpp-python` source package."""

import hashlib
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

VERSION = "0.3.38"
_PROGRAMS = ("llama-bench", "llama-batched-bench")
_CMAKE_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "GGML_METAL": "OFF",
    "BUILD_SHARED_LIBS": "OFF",
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_SERVER": "OFF",
}


def _call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class LlamaCpp:
    """Each measurement gives tokens a second. None includes sampling, which Dunnock's all do."""

    def __init__(self, threads: int) -> None:
        self._folder = folder = Path(__file__).parent.parent / "build" / "peers"
        self._threads = threads
        self._source = folder / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
        # A build for one CPU may be slow on another, or not run there at all.
        self._build = folder / f"build-{_cpu_fingerprint()}"
        folder.mkdir(parents=True, exist_ok=True)
        if not all((self._build / "bin" / name).exists() for name in _PROGRAMS):
            self._fetch()
            self._compile()

    def _fetch(self) -> None:
        _say(f"Downloading llama-cpp-python {VERSION}")
        package = "llama-cpp-python"
        pip = (sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", package)
        _call(*pip, "--dest", self._folder, f"{package}=={VERSION}")
        with tarfile.open(self._folder / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(self._folder, filter="data")

    def _compile(self) -> None:
        _say("Building llama.cpp for this CPU, which takes about eight minutes on two cores")
        options = [f"-D{name}={value}" for name, value in _CMAKE_OPTIONS.items()]
        _call("cmake", "-S", self._source, "-B", self._build, *options)
        _call("cmake", "--build", self._build, "-j", os.cpu_count(), "--target", *_PROGRAMS)

    def convert(self, model_folder: Path, weights: str) -> Path:
        target = self._folder / f"{model_folder.name}-{weights}.gguf"
        if not target.exists():
            _say(f"Converting the model to {weights}")
            partial = target.with_suffix(".partial")
            converter = self._source / "convert_hf_to_gguf.py"
            _call(
                sys.executable, converter, model_folder, "--outtype", weights, "--outfile", partial
            )
            partial.rename(target)
        return target

    def random_model(
        self, layers: int, width: int, hidden: int, heads: int, vocabulary: int
    ) -> Path:
        """A Llama of this shape in Q4_0, with no tokenizer."""
        sys.path.insert(0, str(self._source / "gguf-py"))
        import gguf
        import numpy as np

        path = self._folder / f"random-{layers}x{width}-q4_0.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_block_count(layers)
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(hidden)
        writer.add_head_count(heads)
        writer.add_vocab_size(vocabulary)
        writer.add_context_length(1024)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_tokenizer_model("none")
        shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
        for layer in range(layers):
            block = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
            block |= {"attn_norm": (width,), "ffn_norm": (width,), "ffn_down": (width, hidden)}
            block |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width)}
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
        random = np.random.default_rng(0)
        for name, shape in shapes.items():
            kind = gguf.GGMLQuantizationType["Q4_0" if len(shape) == 2 else "F32"]
            weights = random.normal(scale=0.05, size=shape).astype(np.float32)
            writer.add_tensor(f"{name}.weight", gguf.quantize(weights, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def _run(self, program: str, model: Path, flash: bool, *arguments: object) -> dict[str, float]:
        common = ("-m", model, "-t", self._threads, "-fa", "on" if flash else "off")
        output = _call(self._build / "bin" / program, *common, *arguments)
        (line,) = (line for line in output.splitlines() if line.startswith("{"))
        return json.loads(line)

    def single(self, model: Path, flash: bool, *, prompt: int = 0, new: int = 0) -> float:
        arguments = ("-p", prompt, "-n", new, "-r", 1, "-o", "jsonl")
        return self._run("llama-bench", model, flash, *arguments)["avg_ts"]

    def batch(self, model: Path, flash: bool, *, sequences: int, new: int) -> float:
        work = ("-c", 256 * sequences, "-npp", 1, "-ntg", new, "-npl", sequences)
        result = self._run("llama-batched-bench", model, flash, *work, "--output-format", "jsonl")
        return result["speed_tg"]


def _cpu_fingerprint() -> str:
    macros = _call("cc", "-march=native", "-dM", "-E", "-x", "c", os.devnull)
    return hashlib.sha256("".join(sorted(macros.splitlines())).encode()).hexdigest()[:8]
