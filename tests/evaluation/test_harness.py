"""Dunnock in lm-evaluation-harness, against the harness's own Hugging Face model."""

import json
import random
import sys

import datasets
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import dunnock
from dunnock.tools.evaluation.harness.model import HarnessModel
from support import evaluating, recurrent
from support.evaluating import log_softmax, prose, save_tasks
from support.needs import shared


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        yield


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return save_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def folder(request, tmp_path_factory):
    evaluating.save_with_tokenizer(folder := tmp_path_factory.mktemp("model"), request.param)
    return folder


def both(folder, **arguments):
    # Its cache reads the wrong row where two requests split the same tokens at different places.
    theirs = HFLM(str(folder), device="cpu", dtype="float32", logits_cache=False, **arguments)
    return HarnessModel.create_from_arg_obj({"pretrained": folder, **arguments}), theirs


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0, metadata=("task", 0, 1)) for each in arguments]


def evaluated(model, tasks, shots=0, **settings):
    loaded = TaskManager(include_path=str(tasks), include_defaults=False).load(evaluating.TASKS)
    for task in loaded["tasks"].values():
        task.set_config("num_fewshot", 0 if task.OUTPUT_TYPE == "loglikelihood_rolling" else shots)
        task.set_fewshot_seed(0)
    return evaluate(model, loaded, bootstrap_iters=0, **settings)


def flat(value):
    return [x for each in value for x in flat(each)] if isinstance(value, list | tuple) else [value]


def figures(results):
    return {
        (task, name): value
        for task, row in results["results"].items()
        for name, value in row.items()
        if "," in name and "stderr" not in name
    }


@pytest.mark.parametrize(
    "settings",
    [{}, {"shots": 2}, {"shots": 1, "apply_chat_template": True, "fewshot_as_multiturn": True}],
    ids=["plain", "truncated", "chat"],
)
def test_local_tasks(folder, tasks, settings):
    ours, theirs = (evaluated(model, tasks, **settings) for model in both(folder))
    assert figures(ours) == pytest.approx(figures(theirs), rel=1e-4)
    for task in evaluating.TASKS:
        for own, other in zip(ours["samples"][task], theirs["samples"][task], strict=True):
            assert own["arguments"] == other["arguments"]
            expected = flat(other["resps"])
            if task != "local_generation":
                expected = pytest.approx(expected, rel=1e-5)
            assert flat(own["resps"]) == expected


@pytest.mark.parametrize("arguments", [{}, {"add_bos_token": False}, {"max_length": 16}])
def test_the_split_the_start_token_and_is_greedy(folder, arguments):
    ours, theirs = both(folder, **arguments)
    pairs = [
        ("", "the ferry"),
        ("", "<s>the"),
        ("<s>the", " ferry"),
        ("the ", "ferry"),
        ("the\n\n", "it"),
    ]
    pairs += [("the fer", "ry leaves at"), ("the</s>it", " at</s>"), (prose(60), " gulls")]
    for seed in range(8):
        context = prose(2, seed).strip()
        ids = ours.tok_encode(context)
        best = ours._model.generate(ids, max_tokens=1, temperature=0, ignore_eos=True).text
        if best.strip() and len(ours.tok_encode(context + best)) > len(ids):
            pairs.append((context, best))
    found, expected = (model.loglikelihood(requests(*pairs)) for model in (ours, theirs))
    assert flat(found) == pytest.approx(flat(expected), rel=1e-5)
    assert {is_greedy for _, is_greedy in found} == {False, True}
    texts = requests(("the",), (prose(70),), ("<s>the ferry",))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts))


@pytest.mark.parametrize(
    "keys",
    [
        {"until": "e", "max_gen_toks": 20},
        {"until": ["t", "o"], "max_new_tokens": 20},
        {"until": [], "max_gen_toks": 9, "do_sample": False, "top_p": 0.5, "temperature": 0.7},
        {"max_gen_toks": 30, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"max_gen_toks": 5, "num_beams": 3},
        {"max_gen_toks": 5, "max_length": 20},
        {"max_gen_toks": 9, "do_sample": True, "temperature": 2.0, "top_k": 1},
    ],
)
def test_keys_of_generation(folder, keys):
    ours, theirs = both(folder)
    asked = requests(*((prose(2, seed), keys) for seed in range(5)))
    assert (texts := ours.generate_until(asked)) == theirs.generate_until(asked)
    assert any(texts)


def test_draws_follow_the_harnesss_seed(tiny):
    model, found = HarnessModel(tiny), []
    for seed in (1, 1, 2):
        random.seed(seed)
        found.append(
            model.generate_until(requests(*[("a", {"temperature": 1, "max_gen_toks": 9})] * 3))
        )
    assert found[0] == found[1] != found[2]
    assert len(set(found[0])) == 3
    with pytest.raises(dunnock.DunnockError, match=r"In the task task: .*penalty_alpha"):
        model.generate_until(requests(("a", {"penalty_alpha": 0.6})))


def test_what_the_hugging_face_model_refuses(tiny):
    """An answer that may outgrow the context, a text that does, and a context of blanks."""
    model, text = HarnessModel(tiny), prose(50)
    assert model.generate_until(requests(("a", {}))) == [tiny.generate("a", temperature=0).text]
    ids = list(b"a" + text.encode())
    total = evaluating.nats(evaluating.logits_one_by_one(tiny.logits, ids, 160, 160), ids)
    found = model.loglikelihood(requests(("a", text), (" ", "b"), ("a", "")))
    assert flat(found) == pytest.approx([-total, False, tiny.score(" b").total, False, 0, True])


def test_a_recurrent_model_with_no_start_token(tiny, caplog):
    model, text = recurrent.running(tiny, recurrent.recurrent_plan(False)), prose(70)
    (found,) = HarnessModel(model).loglikelihood_rolling(requests((text,)))
    assert found == pytest.approx(model.score(text, [10]).total)
    assert "no start token" in caplog.text


def test_a_two_way_context():
    model = dunnock.load(shared("checkpoints/irex-prefix"))
    harness = HarnessModel(model)
    context, text = harness.tok_encode("three digits<sep>"), harness.tok_encode("a letter")
    logits = model.logits(context + text[:-1], prefix=len(context))[len(context) - 1 :]
    ((found, _),) = harness.loglikelihood(requests(("three digits<sep>", "a letter")))
    assert found == pytest.approx(log_softmax(logits)[range(len(text)), text].sum())
    (answer,) = harness.generate_until(requests(("three digits<sep>", {})))
    assert answer == model.generate("three digits").text


def test_a_reply_that_is_begun(folder):
    turns = [{"role": "user", "content": "the ferry"}, {"role": "assistant", "content": "it at"}]
    ours, theirs = (model.apply_chat_template(turns, False) for model in both(folder))
    assert ours == theirs


def test_chat_formats_that_are_no_templates(tiny):
    turns, names = [{"role": "user", "content": "Hello"}], set()
    for model in (tiny, dunnock.load(shared("checkpoints/nanochat-2025-10"))):
        harness = HarnessModel(model)
        ids = model.chat(turns, max_tokens=1).prompt_tokens
        assert harness.tok_encode(text := harness.apply_chat_template(turns)) == ids
        begun = harness.apply_chat_template([*turns, {"role": "assistant", "content": "Hi"}], False)
        assert begun == text + (" Hi" if model is tiny else "Hi")
        names.add(harness.tokenizer_name)
    assert len(names) == 2


def test_results_reach_the_cache_as_they_come(tiny, tmp_path):
    model = HarnessModel(tiny)
    cached = CachingLM(model, str(tmp_path / "cache.db"))
    asked = {
        "loglikelihood": requests(("a", "b")),
        "loglikelihood_rolling": requests(("ab",)),
        "generate_until": requests(("a", {"max_gen_toks": 3})),
    }
    for method, each in asked.items():
        found = getattr(model, method)(each)
        setattr(model, method, None)
        assert getattr(cached, method)(each) == found
    cached.dbdict.close()


def test_both_spellings_of_the_command(tasks, tmp_path):
    evaluating.save_with_tokenizer(folder := tmp_path / "model", "gpt2")
    (tmp_path / "run.yaml").write_text(f"model_args: {{pretrained: {folder}, bits: 8}}")
    spellings = [
        [str(folder), "--bits", "8", "--harness"],
        [
            "--harness",
            "--model",
            "dunnock",
            "--model_args",
            f"pretrained={folder},bits=8,device=cpu",
        ],
        [str(folder), "--set", "context=48", "--harness", "run", "-a", "bits=8", "-b", "4"],
        ["--harness", "--config", "run.yaml"],
    ]
    rest = "--include_path", str(tasks), "--tasks", ",".join(evaluating.TASKS), "-o"
    commands = [[*words, *rest, f"out{n}.json"] for n, words in enumerate(spellings)]
    done = evaluating.without_pytorch(commands, tmp_path)
    assert done.stdout.count("|bits_per_byte") == len(spellings)
    assert done.stderr.count("A batch size is not needed") == 1
    expected = figures(evaluated(HarnessModel(dunnock.load(folder, bits=8)), tasks))
    for number in range(len(spellings)):
        found = json.loads(next(tmp_path.glob(f"out{number}*.json")).read_text())
        assert (figures(found), found["config"]["model_bits"]) == (expected, 8)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--harness", "Give the harness's arguments"),
        ("m --json --harness -t x", "--json is not for the harness"),
        ("m -n 5 --harness -t x", "-n is not for the harness"),
        ("m val.txt --harness -t x", "Drop val.txt"),
        ("m --harness --limit 5", "Name the tasks"),
        ("m --harness -t x --model hf", "the model is hf"),
        ("m --harness -t x -a pretrained=n", "pretrained is given twice"),
        ("m --device auto --harness -t x --device cpu", "device is given twice"),
        ("m --harness ls tasks", "uses no model"),
        ("m --harness --config absent.yaml", "The harness stopped: Config file not found"),
    ],
)
def test_commands_that_are_refused(refusal, words, message):
    assert message in refusal(*words.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("bit=8", "Did you mean bits"), ("max_length=161", "context is 160"), ("bits=5", "bits")],
)
def test_arguments_that_are_refused(tiny_folder, arguments, message):
    with pytest.raises(dunnock.DunnockError, match=message):
        HarnessModel.create_from_arg_string(f"pretrained={tiny_folder},tokenizer=bytes,{arguments}")


def test_an_empty_config_is_refused(refusal, tmp_path):
    (tmp_path / "run.yaml").touch()
    assert "must be a mapping" in refusal("m", "--harness", "--config", tmp_path / "run.yaml")


def test_a_missing_extra_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert 'pip install "dunnock[eval]"' in refusal("m", "--harness", "-t", "x")
