"""DRuGS: doses, the scheduler's mixed steps, and whole requests."""

import gc
import json
import math
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dunnock
from dunnock import DunnockError
from dunnock.decoding.drugs import Doses
from dunnock.engine import Feed, Job, pages_for
from dunnock.loading import checked_source
from dunnock.options import resolve
from dunnock.plan import ops
from dunnock.tools.pack import pack
from support import own_model
from support.models import random_ids, save_random
from support.needs import shared
from support.steps import feeding, finish

ALL = {"H": 0.8, "Q": 0.8, "A": 0.8}
IDS = random_ids(90)
PROMPT = IDS[:12]
GREEDY = {"temperature": 0, "max_tokens": 40}


def doses_of(model, **options):
    return Doses(resolve(options, {}), model._speaker.scheduler)


def dosing(ids, cuts, noise, results):
    """A job that feeds `ids` with noise, in pieces, and collects the logits that end each."""

    def method(lease):
        sequence = lease.start(reusable=False)
        for stop in sorted({*cuts, len(ids)}):
            feed = Feed(sequence, ids[len(sequence.tokens) : stop])
            feed.noise = noise
            yield [feed]
            results[stop - 1] = feed.output("logits")[0]

    return Job(method, pages_for(len(ids)))


def last_logits(model, ids, **options):
    results = {}
    noise = doses_of(model, **options).noise(1, 0) if options else None
    finish(model._speaker.scheduler, [dosing(ids, [], noise, results)])
    return results[len(ids) - 1]


def assert_has_every_site(model):
    scheduler = model._speaker.scheduler
    layers = len(scheduler.perturbed.sites) // 3
    expected = [(kind, layer / layers) for layer in range(layers) for kind in "HQA"]
    assert sorted(scheduler.perturbed.sites) == sorted(expected)
    ids = random_ids(12, 20)
    clean = last_logits(model, ids).tobytes()
    assert last_logits(model, ids, drugs={"A": 0}).tobytes() == clean
    dosed = [last_logits(model, ids, drugs={kind: 0.5}) for kind in "HQA"]
    assert np.isfinite(dosed).all()
    assert len({clean, *(each.tobytes() for each in dosed)}) == 4
    return layers


@pytest.fixture(scope="module")
def ten_layers(tmp_path_factory):
    save_random(folder := tmp_path_factory.mktemp("deep"), num_hidden_layers=10)
    return dunnock.load(folder, "bytes")


HILL = [(0.6, 0.5), (0.2, 0), (0.4, 1)]


@pytest.mark.parametrize(
    ("shape", "between", "ratios"),
    [
        ([], "floor", [1] * 10),
        ([(0.5, 2)], "interpolate", [2] * 10),
        (HILL, "interpolate", [0, 0, 0, 0.5, 1, 0.75, 0.5, 0.5, 0.5, 0.5]),
        (HILL, "ceil", [0, 0, 0, 1, 1, 1, 0.5, 0.5, 0.5, 0.5]),
        (HILL, "floor", [0, 0, 0, 0, 1, 0.5, 0.5, 0.5, 0.5, 0.5]),
        ([(0, 0), (1, 1)], "interpolate", np.arange(10) / 10),
        ([(0.3, 1), (0.3, 0)], "interpolate", [1, 1, 1] + [0] * 7),
    ],
)
def test_dose_shapes(ten_layers, shape, between, ratios):
    drugs = {"A": 0.1, "H": 0.3}
    doses = doses_of(ten_layers, drugs=drugs, drugs_shape=shape, drugs_between=between)
    sites = ten_layers._speaker.scheduler.perturbed.sites
    expected = [drugs.get(kind, 0) * ratios[round(10 * depth)] for kind, depth in sites]
    assert doses.noise(0, 0).doses == pytest.approx(expected)


def test_a_shape_that_overdoses_is_refused(tiny):
    tiny.generate(PROMPT, drugs={"Q": math.pi}, max_tokens=2)
    with pytest.raises(DunnockError, match="dose of Q to 4 radians"):
        tiny.generate(PROMPT, drugs={"Q": 1}, drugs_shape=[(0, 4)])


def test_a_shape_that_misses_every_layer_says_so(tiny, caplog):
    doses_of(tiny, drugs={"A": 1}, drugs_shape=[(0.1, 0), (0.2, 1), (0.3, 0)])
    assert "so A is not turned" in caplog.text


def test_each_seed_sample_and_epoch_has_its_own_key(tiny):
    doses, numbers = doses_of(tiny, drugs=ALL), (0, 1, 11)
    keys = {doses.noise(a, b, epoch=c).key for a in numbers for b in numbers for c in numbers}
    assert len(keys) == 27


@pytest.mark.parametrize("bits", [0, 8])
def test_noised_and_clean_logits_are_bit_identical_in_any_company(isa, tiny_folder, bits):
    def load(threads):
        return dunnock.load(tiny_folder, "bytes", threads=threads, bits=bits)

    alone = load(1)
    noises = [doses_of(alone, drugs=ALL).noise(3, sample) for sample in range(2)]
    expected = [{}, {}, {}]
    finish(alone._speaker.scheduler, [feeding(IDS, [], len(IDS), expected[0])])
    for noise, results in zip(noises, expected[1:], strict=True):
        finish(alone._speaker.scheduler, [dosing(IDS, range(1, len(IDS)), noise, results)])
    assert len({each[5].tobytes() for each in expected}) == 1
    assert len({each[6].tobytes() for each in expected}) == 3

    @settings(max_examples=3 if "emulated" in isa else 10)
    @given(
        threads=st.integers(1, 4),
        chunk=st.sampled_from([1, 7, 33, 256]),
        cuts=st.lists(st.sets(st.integers(1, len(IDS)), max_size=6), min_size=3, max_size=3),
    )
    def check(threads, chunk, cuts):
        scheduler, found = load(threads)._speaker.scheduler, [{}, {}, {}]
        scheduler.chunk_tokens = chunk
        first, second = (dosing(IDS, cuts[n], noises[n - 1], found[n]) for n in (1, 2))
        finish(scheduler, [first, feeding(IDS, cuts[0], 3, found[0]), second])
        for results, reference in zip(found, expected, strict=True):
            assert len(IDS) - 1 in results
            for position, row in results.items():
                assert row.tobytes() == reference[position].tobytes(), position

    check()


def test_noised_and_clean_requests_share_their_steps(tiny):
    options = [GREEDY, GREEDY | {"drugs": ALL, "seed": 1}]
    expected = [tiny.generate(PROMPT, **each).tokens for each in options]
    scheduler, steps = tiny._speaker.scheduler, []
    perturbed = scheduler.perturbed

    def recording(cache, spans, noises, masks):
        steps.append([noise is not None for noise in noises])
        return perturbed.run(cache, spans, noises, masks)

    scheduler.perturbed = perturbed._replace(run=recording)
    requests = [tiny.submit(PROMPT, **each) for each in options]
    assert [request.result().tokens for request in requests] == expected
    assert steps == [[False, True]] * 39


@pytest.mark.parametrize("bits", [0, 8])
@pytest.mark.parametrize("packed", [False, True])
def test_the_second_program_needs_no_file_and_packs_nothing(
    tiny_copy, tmp_path, monkeypatch, bits, packed
):
    def open_files():
        gc.collect()
        return len(os.listdir("/dev/fd"))

    options = GREEDY | {"drugs": ALL, "seed": 1}
    expected = dunnock.load(tiny_copy, "bytes", bits=bits).generate(PROMPT, **options).tokens
    source, before = tiny_copy, open_files()
    if packed:
        source = tmp_path / "tiny.dunnock"
        pack(checked_source(tiny_copy, "bytes"), str(source), bits)
    model = dunnock.load(source) if packed else dunnock.load(source, "bytes", bits=bits)
    assert open_files() == before
    shutil.rmtree(tmp_path)
    monkeypatch.delattr("dunnock._native.Matrix")
    model.generate(PROMPT, **GREEDY)
    assert "perturbed" not in vars(model._speaker.scheduler)
    assert model.generate(PROMPT, **options).tokens == expected


@pytest.mark.parametrize("bits", [0, 8])
@pytest.mark.parametrize(
    "name",
    [
        *("nanogpt-char", "nanochat-moe", "bitnet-a", "bitnet-d", "irex", "qa-p", "qa-q", "rasbt"),
        *("nanochat-2025-10", "nanochat-2026-01", "nanochat-2026-03", "lecture-gpt"),
    ],
)
def test_every_family_has_every_site(gpt2_folder, name, bits):
    folder = shared(f"checkpoints/{name}")
    how = json.loads((folder / "expected.json").read_text())["load"]
    model = dunnock.load(folder, settings=how["set"], bits=bits)
    layers = assert_has_every_site(model)
    plan, _ = model._speaker.scheduler.compile_perturbed.args
    assert layers == sum(isinstance(value.op, ops.Attention) for value in plan.values)


def from_the_zoo(name):
    folder = shared(f"zoo/{name}")
    how = json.loads((folder / "expected.json").read_text())["load"]
    tokenizer = folder / how["tokenizer"] if "tokenizer" in how else None
    code = folder / how["code"]
    return dunnock.load(folder / how["path"], tokenizer, code=code, settings=how["set"])


@pytest.mark.parametrize(
    "name", ["per-head", "looped-parallel", "unet-value-residual", "shift-conv", "bitlinear"]
)
def test_captured_models_have_every_site(name):
    assert assert_has_every_site(from_the_zoo(name)) > 1


@pytest.mark.parametrize(
    ("changes", "backend", "message"),
    [
        ({}, "module", "module back end"),
        ({" + mixed.transpose(1, 2).flatten(2)": ""}, "native", "this model has none"),
        ({"self.qkv(x)": "x.repeat(1, 1, 3)"}, "native", "no projections.* cannot turn H"),
    ],
)
def test_a_model_without_the_sites_says_so(tmp_path, changes, backend, message):
    own_model.save_project(tmp_path, changes)
    model = dunnock.load(tmp_path / "net.pt", "bytes", code=tmp_path / "model.py", backend=backend)
    with pytest.raises(DunnockError, match=message):
        model.generate(PROMPT, drugs=ALL)
    assert len(model.generate(PROMPT, max_tokens=3).tokens) == 3


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_dose_of_zero_is_plain_decoding(tiny_folder, backend):
    model = dunnock.load(tiny_folder, "bytes", backend=backend)
    plain = model.generate(PROMPT, **GREEDY)
    sober = model.generate(PROMPT, drugs=dict.fromkeys("HQA", 0), **GREEDY)
    assert (sober.tokens, sober.score) == (plain.tokens, plain.score)


def test_noise_alone_gives_variety_after_the_ordinary_first_token(tiny):
    def texts(seed):
        return [each.tokens for each in tiny.candidates(PROMPT, seed=seed, **options)]

    options = GREEDY | {"drugs": ALL, "samples": 3}
    plain = tiny.generate(PROMPT, **GREEDY).tokens
    assert texts(1) == texts(1)
    everything = {tuple(tokens) for tokens in [plain, *texts(1), *texts(2)]}
    assert len(everything) == 7
    assert {tokens[0] for tokens in everything} == {plain[0]}


@pytest.mark.parametrize("drugs_prompt", [False, True])
def test_after_a_shower_the_logits_are_those_of_a_clean_prefill(tiny, tiny_folder, drugs_prompt):
    options = {"drugs": ALL, "drugs_shower": 25, "drugs_prompt": drugs_prompt, "logprobs": 1}
    completion = tiny.generate(PROMPT, seed=1, temperature=0, max_tokens=80, **options)
    ids = PROMPT + completion.tokens
    clean = dunnock.load(tiny_folder, "bytes").logits(ids)
    rows = clean[len(PROMPT) - 1 : -1].astype(float)
    expected = rows[range(80), completion.tokens] - np.log(np.exp(rows).sum(axis=1))
    errors = np.abs([each.logprob for each in completion.logprobs] - expected)
    assert np.flatnonzero(errors < 1e-5).tolist() == [0, 25, 50, 75][drugs_prompt:]
    # No noised page is left for a later prompt to find.
    results = {}
    finish(tiny._speaker.scheduler, [feeding(ids, [], 1, results)])
    assert results[len(ids) - 1].tobytes() == clean[-1].tobytes()
