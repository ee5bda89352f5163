"""However a module is called, it gives [T, rows]; and a step is used only if it agrees."""

import json

import pytest
import torch
import transformers

from dunnock import DunnockError
from dunnock.usercode.opening import open_model
from support.hobby import IDS, gpt, said

MAKE = "GPT(30, 24, 8, 2, 16)"


@pytest.mark.parametrize(
    ("takes", "gives", "all_positions"),
    [
        ("ids", "self.head(x).transpose(1, 2)", True),
        ("ids", "self.head(x).transpose(0, 1)", True),
        ("ids", "self.head(x).flatten(0, 1)", True),
        ("ids", "{'hidden': x, 'loss': None, 'logits': self.head(x)}", True),
        ("ids", "x.sum(), x, self.head(x)", True),
        ("ids", "self.head(x[:, -1])", False),
        ("ids", "x", True),
        ("ids, start_pos", "self.head(x[:, start_pos:])", True),
        ("ids, targets", "self.head(x), F.cross_entropy(self.head(x).mT, targets)", True),
        ("ids, targets=None", "self.head(x if targets is not None else x[:, -1:])", True),
        ("ids, attention_mask", "self.head(x * attention_mask[..., None])", True),
    ],
)
def test_conventions(hobby, takes, gives, all_positions):
    hobby.write("model.py", gpt(takes=takes, gives=gives))
    hobby.train(gpt(), MAKE)
    model = hobby.matching()
    assert (model.all_positions, model.rows) == (all_positions, 30)


def test_probabilities(hobby):
    hobby.make(gpt(gives="self.head(x).softmax(-1)"), MAKE, logits="m(ids)[0].log()")
    hobby.matching()


@pytest.mark.parametrize("mask", ["src_mask", "src_mask=None"])
def test_sequence_first_with_a_mask_from_outside(hobby, mask):
    source = f"""
    class LM(nn.Module):
        def __init__(self, ntoken, d_model, nhead=2):
            super().__init__()
            self.embedding, self.linear = nn.Embedding(ntoken, d_model), nn.Linear(d_model, ntoken)
            self.layer = nn.TransformerEncoderLayer(d_model, nhead, 16)

        def forward(self, src, {mask}):
            return self.linear(self.layer(self.embedding(src), src_mask))
    """
    logits = "m(ids.T, nn.Transformer.generate_square_subsequent_mask(9))[:, 0]"
    hobby.make(source, "LM(30, 8)", logits=logits)
    model = hobby.matching()
    assert "causal only when given src_mask" in said(model)
    assert model.context is None


def rnn(takes, body, first="nn.Embedding(vocab_size, 30)", layer="LSTM(30, hidden, 2)", more=""):
    return f"""
class RNN(nn.Module):
    def __init__(self, vocab_size, hidden=64, seq_len=10):
        super().__init__()
        self.embed, self.rnn = {first}, nn.{layer}
        self.fc, self.kept = nn.Linear(hidden, vocab_size), None
    def forward(self, {takes}):
        {body}
    {more}
"""


LSTM = "y, state = self.rnn(self.embed(x), state); return self.fc(y), state"
INIT = "def init_hidden(self, n): return torch.zeros(2, n, 12), torch.zeros(2, n, 12)"
STEP = "def step(self, x, state): y, state = self.rnn(self.embed(x)[None], state); return {}, state"
WHOLE = "m.fc(m.rnn(m.embed(ids[0]))[0])"


def stepped(model):
    state, rows = model.stepper.initial(), []
    for position in range(IDS.shape[1]):
        row, state = model.stepper.step(IDS[:, [position]], state, position)
        rows.append(row)
    return torch.cat(rows)


@pytest.mark.parametrize(
    ("source", "logits"),
    [
        (rnn("x, state=None", LSTM), WHOLE),
        (rnn("x, state", LSTM.replace("x), state", "x), tuple(state)"), more=INIT), WHOLE),
        (rnn("x, state", LSTM, "nn.Identity()"), "m(F.one_hot(ids[0], 30).float(), None)[0]"),
        (
            rnn(
                "x, h, c",
                "y, (h, c) = self.rnn(self.embed(x), (h, c)); return self.fc(y), h, c",
                more=INIT,
            ),
            WHOLE,
        ),
        (
            rnn(
                "x, h=None",
                "h = self.rnn(self.embed(x), h); return self.fc(h), h",
                layer="GRUCell(30, hidden)",
            ),
            "(lambda h: torch.cat([m.fc(h := m.rnn(m.embed(ids[:, i]), h)) for i in [0]]))(None)",
        ),
    ],
    ids=["optional", "required", "one-hot", "two arguments", "one token only"],
)
def test_recurrent_modules(hobby, source, logits):
    hobby.make(source, "RNN(30, 12)", logits=logits)
    if "GRUCell" in source:
        state, rows = None, []
        for token in IDS.T:
            row, state = hobby.module(token, state)
            rows.append(row)
        hobby.expected = torch.cat(rows).detach()
    model = hobby.matching()
    assert model.context is None
    torch.testing.assert_close(stepped(model), hobby.expected)


@pytest.mark.parametrize("is_right", [True, False])
def test_a_step_method(hobby, is_right):
    more = INIT + "\n    " + STEP.format("self.fc(y[0])" + ("" if is_right else " + 0.5"))
    source = rnn("x", "return self.fc(self.rnn(self.embed(x))[0])", more=more)
    hobby.make(source, "RNN(30, 12)", logits=WHOLE)
    model = hobby.matching()
    assert (model.stepper is not None) == is_right
    assert model.step_difference == pytest.approx(0 if is_right else 0.5, abs=1e-5)
    assert ("step method differs" in said(model)) != is_right


def test_each_call_is_independent_of_the_last(hobby):
    body = "y, self.kept = self.rnn(self.embed(x), self.kept); return self.fc(y)"
    hobby.make(rnn("x", body), "RNN(30, 12)", logits=WHOLE)
    model = hobby.matching()
    torch.testing.assert_close(model.logits(IDS), hobby.expected)


def test_a_model_that_takes_only_whole_windows(hobby):
    source = gpt(gives="self.head(x + self.pos.weight)")
    hobby.make(source, MAKE, logits="None")
    model = hobby.open()
    assert model.shortest == model.context == 16


def test_no_logits(hobby):
    hobby.make(gpt(gives="x.sum()"), MAKE, logits="None")
    with pytest.raises(DunnockError, match=r"(?s)nothing shaped like logits.*class Logits"):
        hobby.open()


def test_a_live_module_stays_as_it_was(hobby):
    hobby.train(gpt(also="self.drop = nn.Dropout()", gives="self.head(self.drop(x))"), MAKE)
    live = hobby.module.double().train()
    random_state = torch.get_rng_state()
    model = open_model(torch.nn.DataParallel(live), code=None, settings={})
    torch.testing.assert_close(model.logits(IDS), hobby.expected)
    assert model.context == 16
    assert live.training
    assert all(each.dtype == torch.float64 and each.requires_grad for each in live.parameters())
    assert torch.equal(random_state, torch.get_rng_state())
    with pytest.raises(DunnockError, match="takes no setting 'n_heads'"):
        open_model(live, code=None, settings={"n_heads": 2})


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_module_is_refused_by_name():
    traced = torch.jit.trace(torch.nn.Embedding(30, 30), IDS)
    with pytest.raises(DunnockError, match="TorchScript"):
        open_model(traced, code=None, settings={})


@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral"])
def test_transformers_models(tmp_path, kind):
    sizes = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 20}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads)
    original = transformers.AutoModelForCausalLM.from_config(config).eval()
    original.save_pretrained(tmp_path)
    for source in (original, tmp_path):
        model = open_model(source, code=None, settings={})
        torch.testing.assert_close(model.logits(IDS), original(IDS).logits[0])
        assert (model.context, model.stepper) == (20, None)
    assert original.config.use_cache


REMOTE = """
from transformers import PretrainedConfig, PreTrainedModel
class TinyConfig(PretrainedConfig):
    model_type = "tiny_one"
    def __init__(self, width=64, **others):
        super().__init__(**others)
        self.width = width
class Tiny(PreTrainedModel):
    config_class = TinyConfig
    def __init__(self, config):
        super().__init__(config)
        self.tok, self.head = nn.Embedding(30, config.width), nn.Linear(config.width, 30)
        self.post_init()
    def forward(self, input_ids, **_):
        return {"logits": self.head(self.tok(input_ids).cumsum(1))}
"""


def test_code_that_a_model_brings_runs_only_when_trusted(hobby, monkeypatch):
    modules = str(hobby.folder / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    hobby.checkpoint = hobby.folder / "pytorch_model.bin"
    hobby.make(REMOTE, "Tiny(TinyConfig(width=8))", logits="m(ids)['logits'][0]")
    classes = {"AutoConfig": "model.TinyConfig", "AutoModelForCausalLM": "model.Tiny"}
    config = {"model_type": "tiny_one", "width": 8, "auto_map": classes}
    hobby.write("config.json", json.dumps(config))
    with pytest.raises(DunnockError, match="--trust-remote-code"):
        open_model(hobby.folder, code=None, settings={})
    model = open_model(hobby.folder, code=None, settings={}, trust_remote_code=True)
    torch.testing.assert_close(model.logits(IDS), hobby.expected)
    assert set(model.sources) == {hobby.folder / "model.py", hobby.folder / "config.json"}
    hobby.matching()
