"""Checkpoints written by each family's own code, against that code's outputs."""

import json
import subprocess
import sys

import numpy as np
import pytest

import dunnock
from support.models import mean_kl
from support.needs import shared

NAMES = [
    *("nanogpt-char", "nanochat-moe", "nanochat-moe-export", "bitnet-a", "bitnet-d", "irex"),
    *("irex-prefix", "qa-p", "qa-q", "nanochat-2025-10", "nanochat-2026-01", "nanochat-2026-03"),
    *("rasbt", "lecture-gpt"),
]
GREEDY = {"temperature": 0, "max_tokens": 32}


class Case:
    def __init__(self, name):
        self.folder = shared(f"checkpoints/{name}")
        self.expected = json.loads((self.folder / "expected.json").read_text())
        self.arrays = np.load(self.folder / "expected.npz")
        self.logits = self.arrays.get("logits_dropfree", self.arrays["logits"])
        # Rounded activations turn float noise into whole steps.
        self.tolerance = 0.1 if name.startswith("bitnet") else 2e-4

    def load(self, **options):
        """From the top folder, with no tokenizer named."""
        return dunnock.load(self.folder, settings=self.expected["load"]["set"], **options)

    def run(self, model):
        prefix = int(self.arrays.get("prefix_len", 0))
        return model.logits(self.arrays["ids"], prefix)[self.arrays["positions"]]


@pytest.fixture(params=NAMES)
def case(request, gpt2_folder):
    return Case(request.param)


def assert_gives(completion, expected):
    assert completion.prompt_tokens == expected.get("prompt_ids", expected.get("ids"))
    assert completion.tokens == expected["greedy_ids"]
    assert completion.text == expected.get("greedy_text", completion.text)
    assert (completion.finish_reason == "stop") == expected.get("stopped", False)


def test_logits_on_each_instruction_set(case, isa):
    np.testing.assert_allclose(case.run(case.load()), case.logits, rtol=0, atol=case.tolerance)


def test_logits_on_the_numpy_back_end(case):
    logits = case.run(case.load(backend="numpy"))
    np.testing.assert_allclose(logits, case.logits, rtol=0, atol=case.tolerance)


def test_8_bits_stay_close(case, caplog):
    assert mean_kl(case.logits, case.run(case.load(bits=8))) < 0.004
    assert "more than usual" not in caplog.text


def test_greedy_text(case):
    expected, named = case.expected, case.expected["load"].get("tokenizer")
    tokenizer = case.folder / named if named and (case.folder / named).exists() else named
    model = dunnock.load(
        case.folder / expected["load"]["path"], tokenizer, settings=expected["load"]["set"]
    )
    assert_gives(model.generate(expected["prompt"], **GREEDY), expected)
    for key in expected.keys() & {"past_context", "past_window"}:
        long = expected[key]
        options = GREEDY | {"overflow": "crop", "max_tokens": len(long["greedy_ids"])}
        assert_gives(model.generate(long["prompt"], **options), long)
    if crowded := expected.get("capacity_case"):
        dropfree = crowded["greedy_ids_dropfree"]
        assert model.generate(crowded["prompt"], max_tokens=len(dropfree)).tokens == dropfree
        assert "capacity is not applied" in " ".join(model.info.assumptions)
    if chat := expected.get("chat"):
        assert_gives(model.chat(chat["messages"], **GREEDY), chat)
    if requests := expected.get("requests"):
        answers = model.batch([request["text"] for request in requests], beams=1)
        assert [each.text for each in answers] == [request["greedy"] for request in requests]


@pytest.mark.parametrize(
    ("name", "defaults", "step", "loss"),
    [
        ("nanogpt-char", {"template": "{prompt}", "stop_tokens": ()}, 1135, 1.7128),
        (
            "nanochat-2025-10",
            {"template": "<|bos|>{prompt}", "stop_tokens": (1015, 1019)},
            1148,
            2.6649,
        ),
        (
            "nanochat-moe",
            {
                "template": "<|endoftext|>Question: {prompt}\nAnswer:",
                "temperature": 0,
                "top_k": 0,
                "max_tokens": 64,
                "stop_tokens": (),
            },
            1749,
            None,
        ),
        (
            "qa-p",
            {
                "template": "{prompt}[SEP]",
                "temperature": 0.7,
                "top_p": 0.95,
                "top_k": 0,
                "max_tokens": 100,
                "stop_tokens": (1,),
            },
            None,
            None,
        ),
        (
            "bitnet-a",
            {
                "template": "{prompt}",
                "stop_tokens": (),
                "top_k": 40,
                "max_tokens": 150,
                "overflow": "stop",
            },
            None,
            None,
        ),
        (
            "irex",
            {
                "template": "{prompt}<sep>",
                "temperature": 0,
                "beams": 8,
                "beam_stop": "heuristic",
                "rank": "regex",
                "max_tokens": 96,
                "stop_tokens": (2,),
                "ban_tokens": (0, 1),
            },
            None,
            None,
        ),
    ],
)
@pytest.mark.usefixtures("gpt2_folder")
def test_defaults_step_and_loss(name, defaults, step, loss):
    info = Case(name).load().info
    assert (info.defaults, info.step, info.loss) == (defaults, step, pytest.approx(loss, abs=1e-4))


def test_an_empty_prompt_gets_the_scripts_start():
    assert Case("bitnet-a").load().generate("", max_tokens=1).prompt_tokens == [0]
    model = Case("nanogpt-char").load()
    assert model.generate("", max_tokens=1).prompt_tokens == model.tokenizer.encode("\n")


def test_a_two_way_prompt_is_scored_and_slid_as_it_is_generated():
    case = Case("irex-prefix")
    model, prompt = case.load(), case.expected["prompt"]
    answer = model.generate(prompt, logprobs=0)
    assert model.score(answer.tokens, prompt).logprobs == [each.logprob for each in answer.logprobs]
    narrow = dunnock.load(case.folder, settings={"context": 10})
    cropped = narrow.generate(prompt, overflow="crop", max_tokens=3, logprobs=0)
    window = (cropped.prompt_tokens + cropped.tokens[:2])[-10:]
    logits = model.logits(window, prefix=8)[-1].astype(float)
    expected = logits[cropped.tokens[2]] - np.logaddexp.reduce(logits)
    assert cropped.logprobs[2].logprob == pytest.approx(expected, abs=1e-5)


def test_characters_outside_the_vocabulary_are_named():
    for name, prompt, named in [
        ("nanogpt-char", "café 1", "'é', '1'"),
        ("bitnet-a", "a鳥", "'鳥'"),
    ]:
        with pytest.raises(dunnock.DunnockError, match=named):
            Case(name).load().generate(prompt)


def test_llama2cs_own_checkpoint_equals_its_export():
    folder, tokenizer = shared("data/llama2c-pair"), shared("data/stories260K/tok512.bin")
    trained, exported = (
        dunnock.load(folder / name, tokenizer) for name in ("ckpt.pt", "model.bin")
    )
    np.testing.assert_array_equal(trained.logits(range(99)), exported.logits(range(99)))
    assert (trained.info.step, trained.info.defaults) == (500, exported.info.defaults)


def test_a_word_level_fork_of_nanogpt():
    model = dunnock.load(shared("data/gpt-by-hand"))
    assert model.tokenizer.encode("i love gpt") == [11, 0, 16, 0, 8]
    assert model.score("hello world").mean > -2.5  # chance is -3.5
    with pytest.raises(dunnock.DunnockError, match="no 'ai'"):
        model.generate("i love ai")


def test_nothing_imports_pytorch(gpt2_folder):
    script = """if True:
        import json, sys, dunnock
        for folder in sys.argv[1:]:
            expected = json.load(open(folder + "/expected.json"))
            dunnock.load(folder, settings=expected["load"]["set"]).generate("the", max_tokens=2)
        assert "torch" not in sys.modules
    """
    folders = [str(shared(f"checkpoints/{name}")) for name in NAMES]
    subprocess.run([sys.executable, "-c", script, *folders], check=True)
