"""The original scripts' ways of naming a model, and `dunnock inspect`."""

import json
import os

import pytest
import torch

from support.commands import dunnock_command
from support.originals import save_meta, save_nanochat, save_nanogpt, tiny_nanogpt

CHARACTERS = [chr(code) for code in range(256)]


@pytest.fixture
def project(tmp_path):
    save_meta(tmp_path / "my project/data/mine/meta.pkl", CHARACTERS)
    save_nanogpt(
        tmp_path / "my project/out/ckpt.pt",
        config={"dataset": "mine"},
        iter_num=40,
        best_val_loss=1.5,
    )
    (tmp_path / "empty").mkdir()
    return tmp_path / "my project"


def prompt_of(*arguments, cwd, **variables):
    status, output, errors = dunnock_command(
        "run", *arguments, "--json", "-n", 1, cwd=cwd, env=os.environ | variables
    )
    assert status == 0, errors
    return bytes(json.loads(output)["prompt_tokens"]).decode()


def test_the_scripts_ways_of_giving_a_model_and_a_prompt(project):
    empty = project.parent / "empty"
    assert prompt_of(project, "a", "b", cwd=empty) == "a b"
    assert prompt_of("--ckpt", project / "out/ckpt.pt", "a", "b", "--compile", cwd=empty) == "a b"
    assert prompt_of("--hf-path", project, "--prompt", "a", "--bits", 0, cwd=empty) == "a"
    assert prompt_of("three digits", cwd=project) == "three digits"
    assert prompt_of("yes/no or maybe", cwd=project) == "yes/no or maybe"
    assert prompt_of("-p", "a", cwd=empty, CHECKPOINT_DIR=str(project)) == "a"
    save_nanochat(project / "base_checkpoints/d2", tiny_nanogpt(), 7)
    flags = [
        "--source",
        "base",
        "--model-tag",
        "d2",
        "--step",
        7,
        "--tokenizer",
        "bytes",
        "-p",
        "a",
    ]
    assert prompt_of(*flags, cwd=empty, NANOCHAT_BASE_DIR=str(project)) == "Question: a\nAnswer:"
    status, _, errors = dunnock_command("run", "-p", "a", cwd=empty)
    assert (status, "holds no model" in errors) == (2, True)
    for mistyped in ("my runs/ckpt.pt", "my model.dunnock", project / "outt"):
        assert "no file or folder" in dunnock_command("run", mistyped, cwd=project)[2]


def test_inspect(project):
    facts = json.loads(dunnock_command("inspect", project, "--json")[1])
    assert (facts["family"], facts["step"], facts["loss"], facts["settings"]["n_head"]) == (
        "nanoGPT",
        40,
        1.5,
        3,
    )
    assert facts["parts"] == {
        "MLP": 2 * (8 * 36 * 36 + 5 * 36),
        "attention": 2 * (4 * 36 * 36 + 4 * 36),
        "embeddings": 256 * 36,
        "positions": 64 * 36,
        "norms": 5 * 2 * 36,
    }
    assert facts["parameters"] == sum(facts["parts"].values())
    status, text, _ = dunnock_command("inspect", project)
    assert status == 0
    for fact in (
        "nanoGPT",
        "meta.pkl, 256 tokens",
        "1.5000",
        "n_head = 3",
        "activation=gelu_tanh",
        "9,216",
    ):
        assert fact in text


def with_rows(state, rows):
    """Of tokens. 256 would be taken for bytes."""
    tables = ("wte.weight", "lm_head.weight")
    return {name: each[:rows] if name.endswith(tables) else each for name, each in state.items()}


@pytest.mark.parametrize(
    ("content", "facts"),
    [
        (
            lambda: {
                "model": {f"cells.{n}.w": torch.ones(2, 3) for n in range(4)},
                "args": {"size": 3},
            },
            ["cells.N.w: float32[2, 3] x 4", "size = 3", "--code model.py"],
        ),
        (lambda: {"epoch": 3, "losses": [1.0, 2.0]}, ["epoch = 3", "2 entries", "state_dict()"]),
        (lambda: tiny_nanogpt().state, ["transformer.wte.weight", "--set n_head="]),
        (
            lambda: {"model": with_rows(tiny_nanogpt().state, 200), "config": {"n_head": 3}},
            ["nanoGPT", "attention", "--tokenizer"],
        ),
    ],
)
def test_inspect_shows_what_it_cannot_run_and_what_to_try(tmp_path, content, facts):
    torch.save(content(), tmp_path / "model.pt")
    status, text, _ = dunnock_command("inspect", "model.pt", cwd=tmp_path)
    assert status == 0
    assert [fact for fact in facts if fact not in text] == []
