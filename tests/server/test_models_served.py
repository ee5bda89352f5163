"""Whose defaults apply, and models of every kind behind the same routes."""

import json
from types import SimpleNamespace

import pytest
import tokenizers

import dunnock
from support import models, own_model, recurrent
from support.needs import shared
from support.serving import HTTP, NAME, refusal, serving


def choices(url, route="completions", **fields):
    response = HTTP.post(f"{url}/v1/{route}", json=fields)
    assert response.is_success, response.text
    return response.json()["choices"]


def texts(url, **fields):
    return [each["text"] for each in choices(url, **fields)]


def reference(name):
    folder = shared(f"checkpoints/{name}")
    expected = json.loads((folder / "expected.json").read_text())
    how = expected["load"]
    tokenizer = how.get("tokenizer") and folder / how["tokenizer"]
    return dunnock.load(folder / how["path"], tokenizer, settings=how.get("set")), expected


def test_a_request_beats_a_flag_which_beats_the_model(tiny_copy):
    models.edit_json(tiny_copy / "generation_config.json", top_k=3, max_new_tokens=5)
    model = dunnock.load(tiny_copy, "bytes", threads=1)
    with serving(model, defaults={"max_tokens": 30, "seed": 1, "min_p": 0.6}) as url:
        for fields, options in (
            ({}, {"min_p": 0.6}),
            ({"min_p": 0, "top_k": 9}, {"top_k": 9}),
            ({"mirostat": 2}, {"mirostat": 2}),  # min_p gives way, where it would conflict
            ({"beams": 2}, {"beams": 2}),
        ):
            expected = model.generate("a", max_tokens=30, seed=1, **options)
            assert texts(url, prompt="a", **fields) == [expected.text]


def test_a_models_own_length_is_cut_to_the_limit(tiny_copy, caplog):
    models.edit_json(tiny_copy / "generation_config.json", max_new_tokens=32_768)
    with serving(dunnock.load(tiny_copy, "bytes", threads=1)) as url:
        assert texts(url, prompt="a", regex="ok") == ["ok"]
        shown = HTTP.post(f"{url}/playground/defaults", json={}).json()["defaults"]
        assert shown["max_tokens"] == "16384"
    assert "cut to the limit, 16,384" in caplog.text


def test_a_module_that_runs_as_it_is(tmp_path):
    own_model.save_project(tmp_path)
    path = tmp_path / "net.pt"
    model = dunnock.load(path, "bytes", code=tmp_path / "model.py", backend="module")
    options = {"prompt": "abc", "max_tokens": 6, "seed": 1}
    with serving(model) as url:
        found = choices(url, **options, n=2, echo=True, logprobs=0)
    expected = model.candidates(**options, samples=2)
    assert [each["text"] for each in found] == ["abc" + each.text for each in expected]
    assert found[0]["logprobs"]["token_logprobs"][1:3] == pytest.approx(model.score("abc").logprobs)


def test_lm_evaluation_harness_reads_the_librarys_scores(tiny):
    """Its own request and parser. Its transport needs an extra that nothing else does."""
    from lm_eval.models.openai_completions import LocalCompletionsAPI as Api

    prompt = list(b"The ferry")
    endings = [tiny.generate(prompt, temperature=0, max_tokens=4).tokens, list(b" sails")]
    body = Api._create_payload(SimpleNamespace(model=NAME), [prompt + each for each in endings])
    with serving(tiny) as url:
        answer = HTTP.post(f"{url}/v1/completions", json=body).json()
    totals, are_greedy = zip(*Api.parse_logprobs(answer, ctxlens=[len(prompt)] * 2), strict=True)
    assert totals == pytest.approx([tiny.score(each, prompt).total for each in endings])
    assert are_greedy == (True, False)


def test_default_beams_give_way_to_a_draw(tiny):
    options = {"prompt": "a", "max_tokens": 40, "seed": 1}
    with serving(tiny, defaults={"beams": 3}) as url:
        assert texts(url, **options, n=1) == [tiny.generate(**options, beams=3).text]
        assert texts(url, **options, temperature=2) == [
            tiny.generate(**options, temperature=2).text
        ]
        assert texts(url, **options, n=2) == [c.text for c in tiny.candidates(**options, samples=2)]


def test_the_operators_draft_serves_the_requests_that_can_use_it(tiny, tiny_folder):
    defaults = {"draft": dunnock.load(tiny_folder, "bytes"), "draft_tokens": 3}
    options = {"prompt": "a", "max_tokens": 20, "seed": 1}
    with serving(tiny, defaults=defaults) as url:
        (choice,) = choices(url, **options)
        assert choice["timing"]["accepted"] > 0
        assert choice["text"] == tiny.generate(**options).text
        assert texts(url, **options, beams=2) == [tiny.generate(**options, beams=2).text]


def test_a_request_too_large_for_the_cache(tiny_folder):
    with serving(dunnock.load(tiny_folder, "bytes", cache_mb=0.04)) as url:
        for fields in ({"max_tokens": 150}, {"max_tokens": 0, "echo": True, "logprobs": 0}):
            response = HTTP.post(f"{url}/v1/completions", json={"prompt": "a" * 150} | fields)
            assert "cache" in refusal(response)["message"]
        assert texts(url, prompt="a", regex="ok", max_tokens=5) == ["ok"]


def test_a_recurrent_model(tiny):
    model = recurrent.running(tiny, recurrent.recurrent_plan(False))
    prompt, options = "word " * 80, {"max_tokens": 8, "seed": 1}
    with serving(model) as url:
        found = choices(url, prompt=prompt, n=2, echo=True, logprobs=0, **options)
    expected = model.candidates(prompt, samples=2, **options)
    assert [each["text"] for each in found] == [prompt + each.text for each in expected]
    scored = found[0]["logprobs"]["token_logprobs"][1:400]
    assert scored == pytest.approx(model.score(prompt).logprobs)


def test_words_keep_their_spaces(tiny_folder, tmp_path):
    words = {f"{'##' * (n % 2)}w{n}": n for n in range(256)}
    library = tokenizers.Tokenizer(tokenizers.models.WordPiece(words, unk_token="w0"))
    library.decoder = tokenizers.decoders.WordPiece()
    library.save(str(tmp_path / "tokenizer.json"))
    with serving(dunnock.load(tiny_folder, tmp_path / "tokenizer.json")) as url:
        (choice,) = choices(url, prompt="w2", max_tokens=20, seed=1, logprobs=0)
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"]
    assert " " in choice["text"]


@pytest.mark.parametrize("name", ["nanogpt-char", "nanochat-2026-03", "qa-p", "bitnet-d"])
def test_home_trained_models_give_their_scripts_text(name):
    model, expected = reference(name)
    prompt = expected["prompt"]
    with serving(model) as url:
        fields = {"prompt": prompt, "temperature": 0, "max_tokens": 32}
        (choice,) = choices(url, **fields, echo=True, logprobs=1, explain=True)
        if chat := expected.get("chat"):
            fields = {"messages": chat["messages"], "max_tokens": 1, "explain": True}
            assert choices(url, "chat/completions", **fields)[0]["prompt_tokens"] == chat["ids"]
    assert choice["prompt_tokens"] == expected["prompt_ids"]
    assert choice["text"] == prompt + model.generate(prompt, temperature=0, max_tokens=32).text
    tokens = [step["chosen"]["token"] for step in choice["steps"]]
    assert tokens[: len(tokens) - expected["stopped"]] == expected["greedy_ids"]
    assert choice["logprobs"]["text_offset"][len(expected["prompt_ids"])] == len(prompt)


@pytest.mark.parametrize("name", ["irex", "qa-q", "nanochat-2026-03"])
def test_each_echoed_token_is_at_its_offset(name):
    model, expected = reference(name)
    with serving(model) as url:
        fields = {"prompt": expected["prompt"].lower(), "temperature": 0, "max_tokens": 4}
        (choice,) = choices(url, **fields, echo=True, logprobs=0)
    text, found = choice["text"], choice["logprobs"]
    ends = [*found["text_offset"][1:], len(text)]
    parts = [text[start:end] for start, end in zip(found["text_offset"], ends, strict=True)]
    assert parts == ["" if each in model.tokenizer.specials else each for each in found["tokens"]]


@pytest.mark.parametrize(
    ("template", "prompt", "offsets"),
    [("the bird sings {prompt}", "the bird", [0, 0, 0, 0, 3]), ("bi{prompt}", "rd sings", [0, 2])],
)
def test_offsets_in_a_vocabulary_of_words(tiny_folder, template, prompt, offsets):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"the": 0, "bird": 1, "sings": 2}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    with serving(dunnock.load(tiny_folder, words, threads=1)) as url:
        fields = {"prompt": prompt, "template": template, "max_tokens": 0}
        (choice,) = choices(url, **fields, echo=True, logprobs=0)
    assert choice["logprobs"]["text_offset"] == offsets


def test_a_model_with_default_beams_and_a_two_way_prompt():
    model, expected = reference("irex-prefix")
    prompt = expected["prompt"]
    greedy = model.generate(prompt, temperature=0, logprobs=0)
    with serving(model) as url:
        assert texts(url, prompt=prompt) == [model.generate(prompt).text]
        (rest,) = choices(url, prompt=prompt, temperature=0, prefill=greedy.tokens[:2], logprobs=0)
        scoring = {"prompt": prompt, "echo": True, "logprobs": 1}
        assert (
            "see each other" in refusal(HTTP.post(f"{url}/v1/completions", json=scoring))["message"]
        )
    assert rest["logprobs"]["token_logprobs"] == [each.logprob for each in greedy.logprobs[2:]]
