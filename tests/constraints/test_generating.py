"""Constraints and healing, through `generate`."""

import json
import re

import jsonschema
import pytest

import dunnock
from support import models
from support.constraining import JSON_GRAMMAR

BIRD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "wingspan": {"type": "integer", "minimum": 10, "maximum": 300},
    },
    "required": ["name", "wingspan"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "method", [{"samples": 4, "seed": 0}, {"beams": 3}, {"heal": True, "seed": 1}]
)
def test_every_finished_text_validates(tiny, method):
    for completion in tiny.candidates("A bird: ", json_schema=BIRD, **method):
        assert completion.finish_reason == "stop"
        jsonschema.validate(json.loads(completion.text), BIRD)


def test_a_stream_and_a_batch_agree(tiny):
    options = {"regex": "[é小]{3}-forced text-[0-9]{2}", "seed": 3}
    first, second = tiny.batch(["a", "b"], **options)
    assert all(re.fullmatch(options["regex"], each.text) for each in (first, second))
    assert "".join(chunk.text for chunk in tiny.stream("a", **options)) == first.text


def test_a_text_that_is_cut_short_says_so(tiny):
    assert tiny.generate("a", json_schema=BIRD, max_tokens=5).finish_reason == "length"


def test_padded_rows_are_never_chosen(tmp_path):
    models.save_random(tmp_path, vocab_size=400)
    completion = dunnock.load(tmp_path, "bytes").generate("a", regex=".{40}", top_k=0, seed=0)
    assert len(completion.text) == 40
    assert max(completion.tokens) < 256


def test_a_real_model(smollm2_folder):
    model = dunnock.load(smollm2_folder, threads=1)
    prompt = "The capital of France is "
    completion = model.generate(prompt, heal=True, temperature=0, max_tokens=1)
    assert completion.text == "Paris"
    assert model.generate(prompt, heal=True, temperature=0, regex="Rome|Paris").text == "Paris"
    completion = model.generate("[1, 2]\n[3, 4]\n", grammar=JSON_GRAMMAR, temperature=0)
    assert json.loads(completion.text) == [5, 6]
