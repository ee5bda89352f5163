"""A constructor gets its settings from wherever they are, and nothing is guessed in silence."""

import json
import textwrap

import pytest
import torch

from dunnock import DunnockError
from dunnock.usercode.opening import open_model
from dunnock.usercode.setting_names import same_setting
from support.hobby import BLOCK, gpt, said

SIZES = {"vocab_size": 30, "d_model": 24, "n_heads": 3, "n_layers": 2, "max_len": 16}
MAKE = "GPT(30, 24, 3, 2, 16)"
BY_ATTRIBUTE = "cfg.vocab_size, cfg.d_model, cfg.n_heads, cfg.n_layers, cfg.max_len"
BY_KEY = "(cfg[k] for k in ('vocab_size', 'd_model', 'n_heads', 'n_layers', 'max_len'))"
DATACLASS = """
@dataclass
class Config:
    vocab_size: int = None
    d_model: int = 64
    n_heads: int = 8
    n_layers: int = 6
    max_len: int = 128
    ratio: float = 2.0
    betas: list = field(default_factory=list)
    device: str = "cuda"
"""
CLASS = "class Config:\n    d_model = 64\n    n_heads = 8\n    n_layers = 6\n    max_len = 128\n"
DERIVED = """
class Config:
    def __init__(self):
        self.vocab_size, self.n_layers = 100, 6
        self.d_model = 64
        self.n_heads = 8
        self.max_len = 128
        self.inner = 2 * self.d_model
"""
CONSTANTS = "VOCAB = 99\nEMBED_DIM = 64\nNUM_HEADS = 8\nDEPTH = 6\nCTX = 128\nFF = 2 * EMBED_DIM\n"
SPELLINGS = {
    "arguments": gpt(),
    "dataclass": DATACLASS + gpt("cfg: Config", BY_ATTRIBUTE, "int(cfg.ratio * d)"),
    "unannotated": DATACLASS + gpt("cfg", BY_ATTRIBUTE),
    "optional": DATACLASS + gpt("cfg=None", BY_ATTRIBUTE),
    "class attributes": CLASS + gpt("cfg", BY_ATTRIBUTE),
    "class as a global": CLASS + "cfg = Config\ncfg.vocab_size = 9\n" + gpt("", BY_ATTRIBUTE),
    "derived attributes": DERIVED + gpt("cfg", BY_ATTRIBUTE, "cfg.inner"),
    "global object": DATACLASS + "cfg = Config(vocab_size=9)\n" + gpt("", BY_ATTRIBUTE),
    "namespace": gpt("cfg", BY_ATTRIBUTE, "getattr(cfg, 'd_ff', None)"),
    "sections": gpt("cfg", BY_ATTRIBUTE.replace("cfg.", "cfg.model.")),
    "dict": gpt("cfg", BY_KEY, "cfg.get('d_ff')"),
    "keywords": gpt("**cfg", BY_KEY),
    "constants": CONSTANTS + gpt("", "VOCAB, EMBED_DIM, NUM_HEADS, DEPTH, CTX", "FF"),
    "constants as defaults": CONSTANTS
    + gpt("a=VOCAB, b=EMBED_DIM, c=NUM_HEADS, e=DEPTH, f=CTX", "a, b, c, e, f"),
    "argparse": """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--data", required=True)
parser.add_argument("--vocab-size", type=int)
for flag in ("d_model", "n_heads", "n_layers", "max_len"):
    parser.add_argument("--" + flag, type=int, default=8)
cfg = parser.parse_args()
"""
    + gpt("", BY_ATTRIBUTE),
    "from_config": DATACLASS
    + gpt("cfg: Config", BY_ATTRIBUTE)
    + "    from_config = classmethod(lambda cls, values: cls(Config(**values)))",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_takes_the_checkpoints_config_or_the_shapes(hobby, spelling):
    hobby.write("model.py", SPELLINGS[spelling])
    hobby.train(gpt(), MAKE, f"{{'model': m.state_dict(), 'config': {SIZES}, 'step': 5}}")
    assert hobby.matching().context == 16
    hobby.train(gpt(), MAKE)
    assert hobby.matching(n_heads=3).context == 16


def test_settings_under_other_names_and_keys_that_nothing_takes(hobby):
    config = {"n_embd": 24, "num_attention_heads": 3, "block_size": 16, "lr": 1, "window": 5}
    hobby.make(gpt(), MAKE, save=f"{{'model': m.state_dict(), 'hp': {{'model': {config}}}}}")
    assert "records window=5, which the code does not take" in said(hobby.matching())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hparams.json", "\ufeff" + json.dumps(SIZES)),
        ("configs/small.yaml", "model:\r\n  d_model: 24\r\n  heads: 3\r\ntrain:\r\n  lr: 1e-3"),
        ("config.toml", "[big]\nd_model = 64\nn_heads = 4\n[small]\nd_model = 24\nn_heads = 3"),
        ("train.py", "H = 3\ndef main():\n    model = GPT(len(chars), 24, H, 2, 16).to(device)"),
        ("train.py", "p.add_argument('--n-heads', default=3)\np.add_argument('--dim', default=24)"),
        ("config.py", "BIG = dict(d_model=96, n_heads=6)\nSMALL = dict(d_model=3 * 8, n_heads=3)"),
    ],
)
def test_sibling_files(hobby, name, text):
    hobby.make(gpt(), MAKE)
    hobby.write(name, text)
    model = hobby.matching()
    assert "n_heads=3" in said(model)
    assert name in said(model)
    assert hobby.folder / name in model.sources


@pytest.mark.parametrize("heads", ["3.0", '"3"'])
def test_a_count_that_is_written_another_way(hobby, heads):
    hobby.make(gpt("vocab_size, d_model, n_heads, n_layers, max_len"), MAKE)
    hobby.write("hparams.json", f'{{"n_heads": {heads}}}')
    hobby.matching()


@pytest.mark.parametrize("name", ["hparams.json", "config.yaml"])
def test_a_config_that_cannot_be_read_is_named(hobby, name):
    hobby.make(gpt(), MAKE)
    hobby.write(name, '{"n_heads": 3,')
    assert f"{name} cannot be read" in said(hobby.open())
    hobby.write("model.py", gpt("vocab_size, d_model, n_heads, n_layers, max_len"))
    with pytest.raises(DunnockError, match=rf"--set n_heads=N.*\n.*{name} cannot be read"):
        hobby.open()


def test_a_sibling_of_other_sizes_gives_no_head_count(hobby):
    hobby.make(gpt("vocab_size, d_model, n_heads, n_layers, max_len"), MAKE)
    hobby.write("config.yaml", "d_model: 48\nn_heads: 4\nn_layers: 5")
    with pytest.raises(DunnockError, match="If training used them, add --set n_heads=4"):
        hobby.open()


def test_shapes_show_sizes_of_any_name_and_switches(hobby):
    source = gpt(
        "a, b, n_head, c=1, e=40, mult=4.0, use_bias=False, tied=False",
        "a, b, n_head, c, e",
        "int(mult * d), use_bias",
        also="self.head.weight = self.tok.weight if tied else self.head.weight",
    )
    save = "{k: v for k, v in m.state_dict().items() if k != 'head.weight'}"
    hobby.make(source, "GPT(30, 24, 3, 2, 16, 8 / 3, True, True)", save=save)
    assert hobby.matching(n_head=3).context == 16


def test_a_guess_is_corrected_before_a_constant_of_the_same_value(hobby):
    also = "self.a, self.b = nn.Linear(d, size), nn.Linear(READERS * size, READERS * size)"
    hobby.make("READERS = 2\n" + gpt("size", "30, 24, 3, 2, 16", also=also), "GPT(10)")
    assert hobby.matching().settings == {"READERS": 2, "size": 10}


def test_a_default_that_no_shape_confirms_is_said_aloud(hobby):
    hobby.make(gpt(), "GPT(30, 24, 8, 2, 16)")
    assert "Assumed n_heads=8. If training used other values, pass --set" in said(hobby.matching())
    assert "Assumed" not in said(hobby.matching(n_heads=8))


def test_a_default_that_cannot_be_right_is_asked_for(hobby):
    hobby.make(gpt(), "GPT(30, 12, 3, 2, 16)")
    with pytest.raises(DunnockError, match="Add --set n_heads=N"):
        hobby.open()


def test_heads_that_trade_against_their_size_are_not_inferred(hobby):
    source = gpt("vocab_size, n_heads, head_dim", "vocab_size, n_heads * head_dim, n_heads, 2, 16")
    hobby.make(source, "GPT(30, 3, 8)")
    with pytest.raises(DunnockError, match="--set n_heads=N"):
        hobby.open()
    hobby.matching(n_heads=3)


def test_all_that_is_lacking_comes_in_one_message(hobby):
    source = gpt("vocab_size, d_model, n_heads, n_layers, max_len, window, dropout, device")
    hobby.make(source, "GPT(30, 24, 3, 2, 16, 4, 0, 0)")
    with pytest.raises(DunnockError, match="Add --set n_heads=N --set window=VALUE, with"):
        hobby.open()


def test_a_setting_that_nothing_uses_is_an_error(hobby):
    hobby.make("batch_size = 4\n" + gpt(), MAKE)
    with pytest.raises(DunnockError, match=r"no setting 'n_haeds'\. Did you mean n_heads"):
        hobby.open(n_haeds=3)
    with pytest.raises(DunnockError, match="no setting 'batch_size'"):
        hobby.open(n_heads=3, batch_size=3)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("rms_norm_eps", "norm_eps", True),
        ("layer_norm_epsilon", "ln_eps", True),
        ("eps", "norm_eps", False),
        ("max_pos", "block_size", True),
        ("use_bias", "bias", True),
    ],
)
def test_names_that_end_in_s_and_are_no_plurals(one, other, same):
    assert same_setting(one, other) == same


def test_context(hobby):
    hobby.make(gpt(), MAKE)
    assert hobby.matching(n_heads=3, context=12).context == 12
    with pytest.raises(DunnockError, match="--set context=16 or less"):
        hobby.open(n_heads=3, context=40)


def test_weights_that_do_not_fit_show_an_adapter_that_works(hobby):
    hobby.make(gpt(), MAKE)
    with pytest.raises(DunnockError, match=r"do not fit GPT: .* no place for blocks\.1") as caught:
        hobby.open(n_heads=3, n_layers=1)
    adapter = textwrap.dedent(str(caught.value).split("\n\n", 1)[1])
    hobby.write("adapter.py", adapter.replace("n_layers=1", "n_layers=2"))
    hobby.matching("adapter.py:load")


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod.", "model.", "net.module."])
def test_prefixes_and_tensors_that_only_training_uses(hobby, prefix):
    state = f"{{{prefix!r} + k: v for k, v in m.state_dict().items()}}"
    hobby.make(gpt(), MAKE, save=f"{{**{state}, 'aux.weight': torch.ones(3)}}")
    assert "no place for aux.weight" in said(hobby.matching(n_heads=3))


def test_a_lacking_weight_is_an_error(hobby):
    hobby.make(gpt(), MAKE, save="{k: v for k, v in m.state_dict().items() if 'head' not in k}")
    with pytest.raises(DunnockError, match=r"the checkpoint lacks head\.weight"):
        hobby.open(n_heads=3)


def test_another_models_weights_are_compared_with_the_whole(hobby):
    hobby.make(gpt(), MAKE, save="{'other.weight': torch.ones(8, 8)}")
    with pytest.raises(DunnockError, match="do not fit GPT"):
        hobby.open()


def test_a_part_of_the_model_does_not_pass_for_it(hobby):
    whole = """
class LM(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.body, self.out = GPT(vocab_size, 24, 3, 2, 16), nn.Linear(30, 30)
        {}
    def forward(self, ids):
        return self.out(self.body(ids))
"""
    hobby.make(gpt() + whole.format(""), "LM(30)", save="m.state_dict() | {'aux': torch.ones(1)}")
    assert hobby.matching().name == "LM"
    hobby.write("model.py", gpt() + whole.format("1 / 0"))
    with pytest.raises(DunnockError, match="Building LM failed: ZeroDivisionError"):
        hobby.open()


def test_several_classes_that_fit(hobby):
    hobby.make(gpt() + "class Cached(GPT):\n    pass", MAKE)
    with pytest.raises(DunnockError, match=r"several classes .* GPT, Cached\. .*model\.py:Cached"):
        hobby.open(n_heads=3)
    hobby.matching("model.py:GPT", n_heads=3)
    with pytest.raises(DunnockError, match="has no GTP"):
        hobby.open("model.py:GTP")


@pytest.mark.parametrize(
    "save", ["m", "{'model': m, 'epoch': 3}", "{'loss': nn.NLLLoss(), 'net': m}"]
)
def test_a_module_that_was_saved_whole_keeps_its_own_head_count(hobby, save):
    hobby.make(gpt(), MAKE, save=save)
    assert hobby.matching().context == 16


def test_lightning_without_the_library(hobby):
    hobby.write(
        "model.py",
        "import pytorch_lightning as pl",
        gpt(),
        """
        class Lit(pl.LightningModule):
            def __init__(self, lr, **sizes):
                super().__init__()
                self.save_hyperparameters()
                self.model = GPT(**sizes)

            def forward(self, ids):
                return self.model(ids)
        """,
    )
    state = "{'model.' + k: v for k, v in m.state_dict().items()}"
    hobby.train(gpt(), MAKE, f"{{'state_dict': {state}, 'hyper_parameters': {SIZES}}}")
    hobby.matching()
    hobby.matching("model.py:Lit")


def test_a_function_that_assembles_the_parts(hobby):
    source = (
        BLOCK
        + """
class LM(nn.Module):
    def __init__(self, embed, blocks, head):
        super().__init__()
        self.embed, self.blocks, self.head = embed, blocks, head

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))

def build_model(vocab_size, d_model=512, N=6, h=3):
    blocks = nn.Sequential(*(Block(d_model, h) for _ in range(N)))
    return LM(nn.Embedding(vocab_size, d_model), blocks, nn.Linear(d_model, vocab_size))
"""
    )
    hobby.make(source, "build_model(30, 24, 2)")
    assert "h=3" in said(hobby.matching())


def test_the_newest_of_a_folder(hobby):
    hobby.checkpoint = hobby.folder / "out" / "step_1000.pt"
    hobby.make(gpt(), MAKE)
    torch.save({"other": torch.ones(1)}, hobby.folder / "out" / "step_900.pt")
    model = open_model(hobby.folder / "out", code=str(hobby.folder / "model.py"), settings=SIZES)
    assert model.file == hobby.checkpoint


MIXER = """
class GPT(nn.Module):
    def __init__(self, vocab_size, n_embd, n_layer, n_streams, stream_dim):
        super().__init__()
        self.vocab_size, self.streams = vocab_size, n_streams
        self.wte = nn.Embedding(-(-vocab_size // 64) * 64, n_embd)
        self.ins = nn.ModuleList(nn.Linear(n_embd, n_streams * stream_dim) for _ in range(n_layer))

    @classmethod
    def from_config(cls, config):
        return cls(**config)

    def step(self, idx, states):
        x, new = self.wte(idx[:, 0]), []
        for layer, state in zip(self.ins, states):
            new.append(0.5 * state + layer(x).unflatten(-1, (self.streams, -1)).softmax(-1))
            x = x + new[-1].flatten(1)[:, : x.size(1)]
        return (x @ self.wte.weight[: self.vocab_size].T)[:, None] / 100, new

    def forward_with_states(self, idx):
        states, rows = [0] * len(self.ins), []
        for column in idx.split(1, 1):
            logits, states = self.step(column, states)
            rows.append(logits)
        return torch.cat(rows, 1), states

    def forward(self, idx, targets):
        return F.cross_entropy(self.forward_with_states(idx)[0].mT, targets)
"""


def test_the_stream_mixers_fallback_config_and_its_tokenizers_size(hobby):
    how = {"save": "{'model': m.state_dict()}", "logits": "m.forward_with_states(ids)[0][0]"}
    hobby.make(MIXER, "GPT(50, 128, 4, 16, 64)", **how)
    code = str(hobby.folder / "model.py")
    model = open_model(hobby.checkpoint, code=code, settings={}, vocabulary=lambda: 50)
    assert (model.rows, model.context, model.settings["n_streams"]) == (50, None, 16)
    assert "Stream Mixer" in said(model)
    assert model.stepper


@pytest.mark.parametrize("mark", [".", "/"])
def test_dotted_keys(hobby, mark):
    recorded = {f"model{mark}n_heads": 4, f"sampling{mark}n_heads": 2}
    save = f"{{'state_dict': m.state_dict(), 'hyper_parameters': {recorded}}}"
    source = gpt("vocab_size, d_model, n_heads, n_layers, max_len")
    hobby.make(source, "GPT(30, 24, 4, 2, 16)", save=save)
    assert hobby.matching().settings["n_heads"] == 4


@pytest.mark.parametrize("bias", [True, False])
def test_a_config_of_another_size_is_offered_and_a_switch_is_read_from_the_tensors(hobby, bias):
    source = gpt("vocab_size, d_model, n_heads, n_layers, max_len, qkv_bias", block="bias=qkv_bias")
    hobby.make(source, f"GPT(30, 24, 4, 2, 16, {bias})")
    hobby.write("config.yaml", "d_model: 96\nn_layers: 12\nn_heads: 4\nvocab_size: 99")
    with pytest.raises(DunnockError, match=r"needs n_heads, .*config.yaml.* --set n_heads=4$"):
        hobby.open()
    assert hobby.matching(n_heads=4).settings["qkv_bias"] is bias
