"""What `draft` takes, in Python and on the command line, and what it refuses."""

import gc
import json
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dunnock
from dunnock import plan
from dunnock.loading.packs import facts_of, info_of
from dunnock.options import resolve
from support.commands import dunnock_command
from support.drafting import counts
from support.models import edit_tensors, save_random, save_recital
from support.own_model import new_module, save_project
from support.recurrent import recurrent_plan, running

TEXT = {"seed": 1, "max_tokens": 30}


def assert_drafts(model, draft, least=1):
    completion = model.generate("abcabc", draft=draft, draft_tokens=3, **TEXT)
    assert completion.tokens == model.generate("abcabc", **TEXT).tokens
    assert completion.timing.accepted >= least


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "lookup", "beams": 2}, "beams=2 and draft conflict"),
        ({"draft": "lookup", "drugs": {"A": 0.1}}, "drugs=.* and draft conflict"),
        ({"draft_tokens": 2}, "draft_tokens has no effect without draft"),
        ({"draft": "lookup", "draft_tokens": 0}, "draft_tokens must be .* from 1 to 32"),
        ({"draft": True}, "draft must be lookup, self, "),
        ({"draft": ""}, "draft must be lookup, self, "),
        ({"draft": "look-up"}, "'look-up', which is not lookup, self, head.* Did you mean lookup"),
    ],
)
def test_bad_options(tiny, options, message):
    with pytest.raises(dunnock.DunnockError, match=message):
        tiny.generate("a", **options)


def test_a_models_own_beams_do_not_give_way_as_the_text_would_change():
    with pytest.raises(dunnock.DunnockError, match=r"8 beams by default.*set beams to 1"):
        resolve({"draft": "lookup"}, {"beams": 8})
    assert resolve({"draft": "lookup", "temperature": 0}, {"beams": 8}).beams == 1


def test_a_pack_cannot_name_a_draft(tiny):
    facts = facts_of(tiny.info)
    assert info_of(facts, 8)
    assert info_of(facts | {"defaults": {"draft": "another/model"}}, 8) is None


class Reversed:
    vocab_size = 256

    def encode(self, text):
        return [255 - byte for byte in text.encode()]

    def decode(self, ids):
        return bytes(255 - token for token in ids).decode(errors="replace")


def test_another_vocabulary_is_refused_naming_both(tiny, tiny_folder, tmp_path):
    folder = save_recital(tmp_path / "few", [1], vocabulary=200)
    both = f"{folder}.* cannot draft for {tiny_folder}.*"
    for draft in (folder, dunnock.load(folder, "bytes")):
        with pytest.raises(dunnock.DunnockError, match=f"{both}200 tokens, and the model 256"):
            tiny.generate("a", draft=draft)
    folder = save_recital(folder, [1])
    with pytest.raises(dunnock.DunnockError, match=f"{both}its token 0 is"):
        tiny.generate("a", draft=dunnock.load(folder, Reversed()))


def test_rows_that_only_pad_a_vocabulary_do_not_count(tmp_path):
    padded, bare = (
        dunnock.load(save_recital(tmp_path / str(rows), list(b"abc"), rows), "bytes")
        for rows in (300, 256)
    )
    assert_drafts(bare, padded, 20)
    assert padded.generate([299], draft=bare, draft_tokens=2, max_tokens=7).timing.accepted == 4


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_self_needs_no_file_and_shares_the_calibration_of_4_bits(tmp_path, cache_folder, dtype):
    save_random(tmp_path, dtype=dtype, num_hidden_layers=1, max_position_embeddings=40)
    dunnock.load(tmp_path, "bytes", bits=4)
    kept = set(cache_folder.rglob("*.dunnock"))
    model = dunnock.load(tmp_path, "bytes")
    shutil.rmtree(tmp_path)
    assert_drafts(model, "self", 12)
    assert set(cache_folder.rglob("*.dunnock")) == kept != set()


def test_self_is_refused_where_it_cannot_gain(tiny, tiny_folder):
    trits = plan.Ternary((256, 64), lambda start, stop: np.ones((stop - start, 64), np.int8), 1)
    table = plan.Floats((np.ones((256, 64), np.float32),))
    ternary = plan.Plan({"logits": plan.linear(plan.lookup(table, plan.token()), trits)})
    for model, cause in [
        (dunnock.load(tiny_folder, "bytes", bits=8), "runs at 8 bits"),
        (dunnock.load(tiny_folder, "bytes", backend="numpy"), "only on the native back end"),
        (running(tiny, ternary), "narrower already"),
    ]:
        with pytest.raises(dunnock.DunnockError, match=f"{cause}.*lookup"):
            model.generate("a", draft="self")


@pytest.mark.parametrize("backend", ["numpy", "torch", "module"])
def test_a_back_end_that_is_not_bit_identical_says_so_once(tiny, tiny_folder, caplog, backend):
    model = dunnock.load(tiny_folder, "bytes", backend=backend)
    caplog.clear()
    assert_drafts(model, tiny, 20)
    assert_drafts(model, "lookup", 0)
    assert ["may change the text" in each.message for each in caplog.records] == [True]
    if backend != "module":
        assert_drafts(tiny, model, 20)
        assert len(caplog.records) == 1


def test_the_module_back_end_cannot_draft(tiny):
    with pytest.raises(dunnock.DunnockError, match="module back end, which is too slow"):
        tiny.generate("a", draft=dunnock.load(new_module()[0], "bytes", backend="module"))


def test_a_named_draft_borrows_the_code(tmp_path):
    save_project(tmp_path / "small", width=16)
    save_project(tmp_path / "large")
    model = dunnock.load(tmp_path / "large/net.pt", "bytes", code=tmp_path / "large/model.py")
    assert_drafts(model, tmp_path / "small/net.pt")


def test_a_named_draft_borrows_the_tokenizer_that_it_lacks(tmp_path, caplog):
    folder = save_recital(tmp_path, list(b"abc"), vocabulary=300)
    assert_drafts(dunnock.load(folder, "bytes"), folder, 20)
    assert "taken to share the model's tokenizer" in caplog.text


def test_a_damaged_draft_model_is_named(tiny, tiny_copy):
    edit_tensors(tiny_copy, lambda tensors: tensors["lm_head.weight"].fill(np.nan))
    with pytest.raises(dunnock.DunnockError, match=f"draft model {tiny_copy}.* NaN"):
        tiny.generate("a", draft=dunnock.load(tiny_copy, "bytes"), draft_tokens=1)


def test_a_cache_without_room_for_a_second_state(tiny):
    whole = recurrent_plan(False)
    model = running(tiny, whole, cache_mb=1.5 * whole.layout.slot_bytes / 2**20)
    for draft in ("lookup", model):
        with pytest.raises(dunnock.DunnockError, match=r"2 copies.*Raise cache_mb"):
            model.generate("a", draft=draft)


def test_two_models_draft_for_each_other_in_several_threads(tiny, tiny_folder):
    other = dunnock.load(tiny_folder, "bytes", threads=1)

    def work(seed):
        model, draft = (tiny, other) if seed % 2 else (other, tiny)
        return model.generate("a", draft=draft, draft_tokens=1 + seed % 3, **TEXT | {"seed": seed})

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(work, range(12), timeout=60))
    assert [each.tokens for each in found] == [
        x.tokens for x in tiny.batch(["a"] * 12, seed=0, max_tokens=30)
    ]
    assert counts(found)[1] > 150


def test_neither_model_keeps_the_other_alive(tiny_folder):
    gc.disable()
    try:
        model, draft = (dunnock.load(tiny_folder, "bytes") for _ in range(2))
        assert_drafts(model, draft)
        drafters, scheduler = model._speaker.drafters, weakref.ref(model._speaker.scheduler)
        assert len(drafters._loaded) == 1
        del draft
        assert len(drafters._loaded) == 0
        del model, drafters
        assert scheduler() is None
    finally:
        gc.enable()


def test_on_the_command_line(tiny_folder):
    run = "run", tiny_folder, "--tokenizer", "bytes", "--repl", "--json", "-n", 21, "--seed", 1
    lines = b"a\n/set draft_tokens\n/set draft\n/set seed 1\na"
    status, output, errors = dunnock_command(
        *run, "--draft", tiny_folder, "--draft-tokens", 3, stdin=lines
    )
    drafted, plain = map(json.loads, output.splitlines())
    assert (status, drafted["tokens"]) == (0, plain["tokens"])
    timing = drafted["timing"]
    assert timing["accepted"] > 10
    assert re.findall(r"Draft: (\d+) tokens, (\d+) accepted\.", errors) == [
        (str(timing["drafted"]), str(timing["accepted"]))
    ]
    assert "at 8 bits, to draft" in errors
