"""`dunnock batch` on ten times the rows: the same memory, and time in proportion.

The model is tiny and the answers short, so that the handling of rows is what shows.
"""

import argparse
import csv
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from commands import Cost, cost_of, say

_FORMATS = ("jsonl", "csv", "parquet")
_WIDTH, _TOKENS = 64, 8
_MOST_MEMORY, _MOST_TIME = 1.1, 11  # of ten times the rows, against one
_ONLY_LIBRARY = """
import json, sys, dunnock
prompts = [json.loads(line)["prompt"] for line in open(sys.argv[2])]
dunnock.load(sys.argv[1], "bytes", cache_mb=8).batch(prompts, max_tokens=int(sys.argv[3]), seed=1)
"""


def _save_model(folder: Path) -> None:
    draw, layer = np.random.default_rng(0).standard_normal, "model.layers.0"
    shapes = {
        "model.embed_tokens": (256, _WIDTH),
        "lm_head": (256, _WIDTH),
        "model.norm": (_WIDTH,),
        f"{layer}.input_layernorm": (_WIDTH,),
        f"{layer}.post_attention_layernorm": (_WIDTH,),
        **{f"{layer}.self_attn.{port}_proj": (_WIDTH, _WIDTH) for port in "qkvo"},
        **{f"{layer}.mlp.{part}_proj": (_WIDTH, _WIDTH) for part in ("gate", "up", "down")},
    }
    tensors = {f"{name}.weight": draw(shape, np.float32) / 4 for name, shape in shapes.items()}
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    sizes = {"vocab_size": 256, "hidden_size": _WIDTH, "intermediate_size": _WIDTH}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **counts}))


def _save_rows(stem: Path, count: int) -> None:
    """With a wide column, so that holding the rows could not go unseen."""
    noise = random.Random(0).randbytes
    rows = [{"id": n, "prompt": noise(20).hex(), "notes": noise(500).hex()} for n in range(count)]
    stem.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), stem.with_suffix(".parquet"))
    with stem.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def _cost(model: Path, source: Path) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, "-m", "dunnock", "batch", model, source, "--tokenizer", "bytes"
        # The cache keeps old prompts up to its limit, which even the fewer rows must reach.
        flags = "-n", _TOKENS, "--seed", 1, "--cache-mb", 8, "--quiet"
        return cost_of(*command, *flags, "-o", Path(folder, source.name))


def _median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="The fewer rows. Try 200.")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    few, many = counts = arguments.rows, 10 * arguments.rows
    costs: dict[tuple[str, int], list[Cost]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _save_model(model := folder / "model")
        for count in counts:
            _save_rows(folder / str(count), count)
        for turn in range(arguments.rounds):
            say(f"Round {turn + 1} of {arguments.rounds}")
            library = sys.executable, "-c", _ONLY_LIBRARY, model, folder / f"{few}.jsonl", _TOKENS
            costs.setdefault(("library", few), []).append(cost_of(*library))
            for form in _FORMATS:
                for count in counts:
                    cost = _cost(model, folder / f"{count}.{form}")
                    costs.setdefault((form, count), []).append(cost)
    print(f"| In and out | {few:,} rows | {many:,} rows | Time | Peak memory | Target |")
    print("|---|---|---|---|---|---|")
    for form in _FORMATS:
        both = small, large = [_median(costs[form, count]) for count in counts]
        time, memory = large.seconds / small.seconds, large.peak_megabytes / small.peak_megabytes
        cells = [f"{each.seconds:.1f} s, {each.peak_megabytes:.0f} MB" for each in both]
        verdict = "met" if time <= _MOST_TIME and memory <= _MOST_MEMORY else "MISSED"
        print(f"| {form} | {' | '.join(cells)} | {time:.1f}x | {memory:.2f}x | {verdict} |")
    alone = _median(costs["library", few])
    print(f"| `model.batch` | {alone.seconds:.1f} s, {alone.peak_megabytes:.0f} MB | | | | |")


if __name__ == "__main__":
    main()
