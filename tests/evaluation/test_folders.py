"""A folder of checkpoints, as a table and a plot."""

import os
import shutil
import weakref
from pathlib import Path

import matplotlib.image
import pytest
import torch

from dunnock.cli import eval_results
from dunnock.tools.evaluation.plotting import drawn
from dunnock.tools.evaluation.saves import stages_in
from support import models, originals, own_model

BYTES = "--tokenizer", "bytes"


def save(path, scale=1.0, **entries):
    original = originals.tiny_nanogpt()
    state = {name: scale * tensor for name, tensor in original.state.items()}
    return originals.save_nanogpt(path, original, model=state, **entries)


@pytest.fixture
def run(tmp_path):
    """Neither the names' order nor the files' ages are the order of training."""
    for step in (1000, 20, 100):
        save(tmp_path / f"out/ckpt_{step}.pt", 20 / step)
        torch.save({"state": {0: torch.ones(2)}}, tmp_path / f"out/optimizer_{step}.pt")
    save(tmp_path / "out/best.pt", 0.1, iter_num=500)
    torch.save([2.5, 2.1], tmp_path / "out/losses.pt")
    return tmp_path / "out"


def test_each_row_is_what_its_file_gives_alone(results, run, text_file):
    rows = results(run, text_file, *BYTES)
    assert [(row["step"], Path(row["file"]).name) for row in rows] == [
        (20, "ckpt_20.pt"),
        (100, "ckpt_100.pt"),
        (500, "best.pt"),
        (1000, "ckpt_1000.pt"),
    ]
    losses = [row["loss"] for row in rows]
    assert losses == [results(row["file"], text_file, *BYTES)[0]["loss"] for row in rows]
    assert len(set(losses)) == 4
    assert [row["loss"] for row in results(run, text_file, *BYTES, "--step", 100)] == losses[1:2]


def test_the_table_goes_on_past_a_damaged_file(run_eval, run, text_file, tmp_path):
    os.truncate(run / "ckpt_100.pt", 3000)
    (run / "ckpt_2000.pt").touch()
    status, output, errors = run_eval(run, text_file, *BYTES, "--plot", tmp_path / "curve.png")
    header, *rows = output.splitlines()
    assert status == 1
    assert header.split()[:5] == ["Checkpoint", "Step", "Bits", "per", "byte"]
    assert [row.split()[1] for row in rows] == ["20", "100", "500", "1,000", "2,000"]
    assert ["Failed: " in row for row in rows] == [False, True, False, False, True]
    assert {len(row) for row in rows if "Failed" not in row} == {len(header)}
    assert "left out: losses.pt" in errors
    assert errors.count("The files do not record activation") == errors.count("Loaded ") == 1
    assert "Checkpoint 5 of 5" in errors
    assert matplotlib.image.imread(tmp_path / "curve.png").std() > 0


def test_a_folder_with_nothing_sound_is_an_error(run_eval, run, text_file):
    status, output, errors = run_eval(run, text_file, *BYTES, "--window", 100_000)
    assert (status, output.count("Failed: ")) == (2, 4)
    assert "No checkpoint could be measured" in errors


def test_hugging_face_checkpoints(results, tiny_folder, tiny_reference, tmp_path, text_file):
    out = shutil.copytree(tiny_folder, tmp_path / "out")
    for step in (500, 1000, 1500):
        folder = shutil.copytree(tiny_folder, out / f"checkpoint-{step}")
        for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
            torch.save({"state": torch.ones(2)}, folder / name)
    torch.save(tiny_reference.state_dict(), out / "checkpoint-500/pytorch_model.bin")
    (out / "checkpoint-1500/model.safetensors").unlink()
    tiny_reference.save_pretrained(out / "checkpoint-90", max_shard_size="200KB")
    rows = results(out, text_file, *BYTES, status=1)
    assert [row["step"] for row in rows] == [90, 500, 1000, 1500, None]
    assert "holds no model" in rows.pop(3)["error"]
    assert len({row["loss"] for row in rows}) == 1


def test_a_model_in_two_formats_is_one_model(tiny_copy, tiny_reference):
    torch.save(tiny_reference.state_dict(), tiny_copy / "pytorch_model.bin")
    save(tiny_copy / "original/consolidated.pth")
    assert stages_in(str(tiny_copy), None, None) == []


def test_a_half_written_llama2c_file(results, tiny_reference, tmp_path, text_file):
    (tmp_path / "model_1.bin").write_bytes(models.llama2c_bytes(tiny_reference))
    (tmp_path / "model_2.bin").touch()
    (tmp_path / "train_3.bin").write_bytes(b"\1\2" * 99)
    rows = results(tmp_path, text_file, *BYTES, status=1)
    assert [(row["step"], "error" in row) for row in rows] == [(1, False), (2, True)]


def test_nanochat_runs_are_kept_apart(results, tmp_path, text_file, monkeypatch):
    sizes = {"n_layer": 2, "n_head": 3, "n_kv_head": 3, "n_embd": 24, "sequence_len": 64}
    original = originals.Original(originals.nanochat, parts=(), vocab_size=256, **sizes)
    for tag, step in (("d2", 30), ("d2", 4), ("d1", 50), ("d1", 6)):
        folder = originals.save_nanochat(tmp_path / "base_checkpoints" / tag, original, step)
        torch.save({"state": torch.ones(2)}, folder / f"optim_{step:06d}_rank0.pt")
    assert [row["step"] for row in results(tmp_path, text_file, *BYTES)] == [6, 50, 4, 30]
    monkeypatch.setenv("NANOCHAT_BASE_DIR", str(tmp_path))
    assert [row["step"] for row in results(text_file, *BYTES, "--model-tag", "d2")] == [4, 30]


def test_one_model_is_in_memory_at_a_time(results, tmp_path, text_file, monkeypatch):
    for seed in (1, 2, 3):
        own_model.save_project(tmp_path, seed=seed)
        saved = torch.load(tmp_path / "net.pt")
        torch.save(saved | {"step": seed}, tmp_path / f"net_{seed}.pt")
    (tmp_path / "net.pt").unlink()
    earlier, load = [], eval_results.load_model

    def watched(arguments):
        assert [each() for each in earlier] == [None] * len(earlier)
        model = load(arguments)
        earlier.append(weakref.ref(model._speaker.scheduler))
        return model

    monkeypatch.setattr(eval_results, "load_model", watched)
    rows = results(tmp_path, text_file, *BYTES, "--code", tmp_path / "model.py")
    assert len(earlier) == len({row["loss"] for row in rows}) == 3


def test_files_that_only_their_own_code_can_read(results, tmp_path, text_file):
    adapter = """
def build(checkpoint):
    torch.manual_seed(torch.load(checkpoint)["seed"])
    return Net(64, 2, 72)
"""
    own_model.save_project(tmp_path, extra=adapter)
    (tmp_path / "net.pt").unlink()
    for seed in (1, 2):
        torch.save({"seed": seed}, tmp_path / f"seed_{seed}.pt")
    code = "--code", f"{tmp_path}/model.py:build", "--backend", "module", "--window", 72
    assert len({row["loss"] for row in results(tmp_path, text_file, *BYTES, *code)}) == 2


def test_pairs_over_a_folder(run_eval, refusal, run, tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,answer\na,never this\nb,\n")
    plot = tmp_path / "curve.svg"
    status, output, errors = run_eval(run, path, *BYTES, "-n", 2, "--plot", plot)
    assert (status, output.count("0.00%"), errors.count("Line 3:")) == (1, 4, 1)
    assert all(
        f">{text}<" in plot.read_text() for text in ("Exact match, %", "ckpt_*.pt", "best.pt")
    )
    assert "--misses is for one checkpoint" in refusal(run, path, "--misses")


@pytest.mark.parametrize(
    ("files", "axis", "lines"),
    [
        (["a_9.pt", "a_10.pt", "b$_5.pt", "b$_70.pt"], "Training step", [[9, 10], [5, 70]]),
        (["epoch=0-step=9.ckpt", "epoch=1-step=18.ckpt", "last.ckpt"], "Training step", [[9, 18]]),
        (["epoch_0.pt", "epoch_9.pt", "epoch_10.pt", "best.pt"], "Epoch", [[0, 9, 10]]),
        (["ep1_it5.pt", "ep1_it10.pt", "ep2_it5.pt"], "Row of the table", [[1, 2, 3]]),
        (["large.pt", "small.pt"], "Row of the table", [[1], [2]]),
    ],
)
def test_the_order_and_the_axis(tmp_path, files, axis, lines):
    for name in files:
        torch.save({"w": torch.ones(2, 2)}, tmp_path / name)
    stages = stages_in(str(tmp_path), None, None)
    assert [stage.name for stage in stages] == files
    (axes,) = drawn({stage: 1.5 + n for n, stage in enumerate(stages)}, "", "").axes
    assert axes.get_xlabel() == axis
    assert [list(line.get_xdata()) for line in axes.lines] == lines
    heights = [y for line in axes.lines for y in line.get_ydata()]
    assert heights == [1.5 + n for n in range(len(heights))]


@pytest.mark.parametrize(("name", "message"), [("a.txt", ".png, .svg"), ("no/a.png", "exists")])
def test_a_bad_plot_is_refused_before_the_work(refusal, run, text_file, tmp_path, name, message):
    assert message in refusal(run, text_file, *BYTES, "--plot", tmp_path / name)
