"""`dunnock check`."""

import json

import numpy as np
import pytest
import torch

import dunnock
from dunnock.cli.main import main
from dunnock.loading.divergence import divergence
from dunnock.tools.findings import cost_of_bits
from support.hobby import Hobby
from support.needs import shared
from support.originals import save_nanogpt
from support.own_model import LEAKS, UNSUPPORTED, save_project

SHORT_FORWARD = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.head = nn.Embedding(256, 8), nn.Linear(8, 256)
        self.gru = nn.GRU(8, 8, batch_first=True)

    def forward(self, ids, state=None):
        assert ids.shape[1] <= 100
        x, state = self.gru(self.tok(ids), state)
        return self.head(x), state
"""


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setattr("dunnock.tools.findings._MOST_TIMED_TOKENS", 8)
    monkeypatch.setattr("dunnock.tools.findings._MOST_REPEATS", 1)

    def run(*arguments):
        status = main(["check", *map(str, arguments), "--json", "--threads", "1"])
        findings = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        return status, {each["check"]: each for each in findings}

    return run


def verdicts(findings):
    return [findings[name]["passed"] for name in ("engine", "causal", "step")]


def test_a_sound_model(tmp_path, check):
    save_project(tmp_path)
    status, findings = check(tmp_path, "--code", tmp_path / "model.py")
    assert (status, verdicts(findings)) == (0, [True, True, None])
    assert 0 < findings["8 bits"]["figures"]["mean_kl"] < 1e-3
    assert findings["speed"]["figures"].keys() == {"as_stored", "at_8_bits", "module", "tokens"}


@pytest.mark.parametrize(
    ("changes", "causal", "line"),
    [(LEAKS, False, "mixed = F.scaled_dot"), (UNSUPPORTED, True, "bessel_j0")],
)
def test_a_model_that_cannot_be_captured(tmp_path, check, changes, causal, line):
    save_project(tmp_path, changes)
    status, findings = check(tmp_path, "--code", tmp_path / "model.py")
    assert (status, verdicts(findings)) == (1, [False, causal, None])
    assert line in findings["engine" if causal else "causal"]["summary"]
    assert (findings["causal"]["figures"]["moved"] > 0.01) != causal


@pytest.mark.parametrize("right", [True, False])
def test_a_step_is_compared_with_forward(tmp_path, check, right):
    folder = shared("zoo/stream-mixer")
    source = (folder / "model.py").read_text()
    wrong = source.replace("* state + write", "* state * 0.9 + write")
    (tmp_path / "model.py").write_text(source if right else wrong)
    status, findings = check(folder / "model.pt", "--code", tmp_path / "model.py")
    assert (status, findings["step"]["passed"]) == (int(not right), right)
    assert findings["causal"]["passed"]


def test_a_forward_that_takes_no_long_text_leaves_the_step_unchecked(tmp_path, check):
    hobby = Hobby(tmp_path)
    hobby.make(SHORT_FORWARD, "Net()", logits="m(ids)[0][0]")
    model = hobby.checkpoint, "--code", tmp_path / "model.py", "--tokenizer", "bytes"
    _, findings = check(*model)
    assert verdicts(findings) == [False, True, None]
    assert "--set context=N" in findings["engine"]["summary"]
    assert verdicts(check(*model, "--set", "context=100")[1]) == [True, True, True]


def test_a_two_way_prompt_is_said_to_be_one(check):
    _, findings = check(shared("checkpoints/irex-prefix") / "ckpt/tiny")
    assert "two-way" in findings["causal"]["summary"]


def test_a_family_gets_what_applies(tmp_path, capsys):
    assert main(["check", str(save_nanogpt(tmp_path / "ckpt.pt")), "--tokenizer", "bytes"]) == 0
    engine, _, _, bits, speed = capsys.readouterr().out.splitlines()
    assert "--code" in engine
    assert "Mean KL" in bits
    assert "at 8 bits" in speed


def test_4_bits_are_measured_on_request_and_recalled_from_a_pack(tiny_folder, tmp_path, check):
    model = tiny_folder, "--tokenizer", "bytes"
    costs = {bits: check(*model, "--bits", bits)[1][f"{bits} bits"] for bits in (8, 4)}
    assert costs[4]["figures"]["mean_kl"] > 10 * costs[8]["figures"]["mean_kl"]
    assert main(["pack", *map(str, model), "--bits", "4", "-o", str(tmp_path / "pack")]) == 0
    _, findings = check(tmp_path / "pack")
    assert findings["4 bits"]["figures"] == {
        "mean_kl": dunnock.load(tmp_path / "pack").info.mean_kl
    }
    assert "at_4_bits" in findings["speed"]["figures"]
    assert check(*model, "--bits", 0) == (2, {})


def test_the_cost_is_the_divergence_on_the_models_own_text(tiny, tiny_folder, monkeypatch):
    narrow, texts = dunnock.load(tiny_folder, "bytes", bits=8), []

    def recording(exact, narrow, whole):
        texts.extend(text.ids for text in whole)
        return divergence(exact, narrow, whole)

    monkeypatch.setattr("dunnock.tools.findings.divergence", recording)
    figures = cost_of_bits(tiny, narrow).figures
    p, q = (
        torch.tensor(np.concatenate([of(ids) for ids in texts])).double().log_softmax(-1)
        for of in (tiny.logits, narrow.logits)
    )
    expected = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert figures["mean_kl"] == pytest.approx(expected.item())
    assert figures["top1_agreement"] == (p.argmax(-1) == q.argmax(-1)).double().mean().item()
