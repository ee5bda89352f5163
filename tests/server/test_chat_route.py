"""/v1/chat/completions, through the official client."""

import json
from typing import Literal

import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import dunnock
from support import models
from support.serving import HTTP, NAME, client_of, serving

HELLO = [{"role": "user", "content": "Hello"}]
USUAL = {"model": NAME, "messages": HELLO, "max_completion_tokens": 20, "seed": 5}


@pytest.fixture(scope="module")
def chat(url):
    return client_of(url).chat.completions


def test_a_reply_is_the_librarys_in_openais_shape(model, url):
    body = USUAL | {"logprobs": True, "top_logprobs": 3}
    answer = ChatCompletion.model_validate(
        HTTP.post(f"{url}/v1/chat/completions", json=body).json()
    )
    expected = model.chat(HELLO, max_tokens=20, seed=5, logprobs=3)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert answer.usage.prompt_tokens == len(expected.prompt_tokens)
    for found, entry in zip(choice.logprobs.content, expected.logprobs, strict=True):
        assert (found.bytes, found.logprob) == ([entry.token], entry.logprob)
        assert [(*each.bytes, each.logprob) for each in found.top_logprobs] == entry.alternatives


def test_each_streamed_choice_begins_with_its_role_and_ends_with_its_reason(url):
    body = USUAL | {"n": 2, "stream": True}
    *events, _, _ = HTTP.post(f"{url}/v1/chat/completions", json=body).text.split("\n\n")
    chunks = [ChatCompletionChunk.model_validate_json(each[len("data: ") :]) for each in events]
    for index in range(2):
        first, *middle, last = (c for chunk in chunks for c in chunk.choices if c.index == index)
        assert (first.delta.role, first.delta.content) == ("assistant", "")
        assert {(each.delta.role, each.finish_reason) for each in middle} == {(None, None)}
        assert (last.delta.content, last.finish_reason, last.seed) == (None, "length", 5)


def test_the_clients_own_accumulator_rebuilds_the_answer(chat):
    fields = USUAL | {"n": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat.create(**fields)
    with chat.stream(**fields, stream_options={"include_usage": True}) as stream:
        rebuilt = stream.until_done().current_completion_snapshot
    assert rebuilt.usage == whole.usage
    for found, expected in zip(rebuilt.choices, whole.choices, strict=True):
        assert found.message.content == expected.message.content
        assert found.logprobs.content == expected.logprobs.content


def test_parts_roles_and_a_reply_sent_back(model, chat):
    reply = chat.create(**USUAL | {"max_completion_tokens": 4}).choices[0].message
    parts = [{"type": "text", "text": "Go "}, {"type": "text", "text": "on"}]
    sent = [
        {"role": "developer", "content": "Be brief"},
        reply.model_dump(),
        {"role": "user", "content": parts, "name": "wren"},
    ]
    plain = [
        {"role": "system", "content": "Be brief"},
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": "Go on"},
    ]
    (choice,) = chat.create(**USUAL | {"messages": sent}, extra_body={"explain": True}).choices
    assert choice.prompt_tokens == model.chat(plain, max_tokens=0).prompt_tokens


def test_a_name_reaches_the_chat_template(tiny_folder):
    model = dunnock.load(tiny_folder, "bytes", threads=1)
    model.tokenizer.chat_template = "{{ messages[0].name }}>{{ messages[0].content }}"
    body = USUAL | {"messages": [HELLO[0] | {"name": "wren"}], "explain": True}
    with serving(model) as url:
        (choice,) = HTTP.post(f"{url}/v1/chat/completions", json=body).json()["choices"]
    assert bytes(choice["prompt_tokens"]) == b"wren>Hello"


def test_response_formats(chat):
    class Bird(pydantic.BaseModel):
        kind: Literal["wren", "dunnock"]
        sings: bool

    fields = USUAL | {"max_completion_tokens": 100}
    reply = chat.parse(**fields, response_format=Bird).choices[0].message
    assert isinstance(reply.parsed, Bird)
    sent_back = [*HELLO, reply.model_dump(warnings=False), *HELLO]
    assert chat.create(**USUAL | {"messages": sent_back}).choices
    fields["logit_bias"] = {str(ord(each)): 9 for each in '"}'}
    (choice,) = chat.create(**fields, response_format={"type": "json_object"}).choices
    assert (type(json.loads(choice.message.content)), choice.finish_reason) == (dict, "stop")
    (plain,) = chat.create(**fields, response_format={"type": "text"}).choices
    assert plain.message == chat.create(**fields).choices[0].message


@pytest.mark.parametrize("fields", [{}, {"stop": []}, {"stop": "zzz"}, {"prefill": [ord("o")]}])
def test_a_turn_ends_where_the_format_says(tmp_path, fields):
    model = dunnock.load(models.save_recital(tmp_path / "m", list(b"ok\nUser:")), "bytes")
    with serving(model) as url:
        body = USUAL | {"prefill": [0]} | fields
        (choice,) = HTTP.post(f"{url}/v1/chat/completions", json=body).json()["choices"]
    expected = "k" if "prefill" in fields else "ok"
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected, "stop")


def test_a_published_model_with_its_own_template(smollm2_folder):
    model = dunnock.load(smollm2_folder, threads=1)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(model, "org/name") as url:
        client = client_of(url)
        name = client.models.retrieve("org/name").id
        (choice,) = client.chat.completions.create(
            model=name, messages=messages, temperature=0, logprobs=True
        ).choices
        long = {"messages": [{"role": "user", "content": "word " * 9000}]}
        assert HTTP.post(f"{url}/v1/chat/completions", json=long).status_code == 400
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    spelled = b"".join(bytes(each.bytes) for each in choice.logprobs.content)
    assert spelled.decode() == choice.message.content
    text = "Dès l'aube, 3 wrens sang.\n" * 400  # long texts are tokenised another way
    assert model.tokenizer.encode(text) == model.tokenizer.encode(text[:26]) * 400
