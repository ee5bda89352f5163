"""Bad requests get a clear refusal in OpenAI's shape, and the server goes on."""

import json
import sys
import typing

import httpx
import openai
import pytest
from openai.types import completion_create_params as of_completions
from openai.types.chat import completion_create_params as of_chat

import dunnock
from dunnock.errors import OutsideTableError
from dunnock.options import FIELDS
from dunnock.server import limits
from support import models
from support.serving import HTTP, LEGACY_ROUTE, client_of, refusal, serving

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
SOUND = {COMPLETIONS: {"prompt": "a", "max_tokens": 3}, CHAT: {"messages": HELLO, "max_tokens": 3}}
OPENAIS = {
    COMPLETIONS: typing.get_type_hints(of_completions.CompletionCreateParamsStreaming),
    CHAT: typing.get_type_hints(of_chat.CompletionCreateParamsStreaming),
}


@pytest.fixture(scope="module")
def model(tiny_folder):
    return dunnock.load(tiny_folder, "bytes", threads=1)


@pytest.fixture(scope="module")
def url(model):
    with serving(model, places=2) as url:  # so few that a place which leaked would show
        yield url


def post(url, route, **fields):
    return HTTP.post(url + route, content=json.dumps(SOUND[route] | fields))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "no NaN"),
        (b'{"logit_bias": {"1": -Infinity}}', "no -Infinity"),
        (b'{"temperature": 1e999}', "finite"),
        (b'{"seed": %s}' % (b"9" * 5000), "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "a", "stop": "\\udc00"}', "surrogate"),
        (b'{"prompt": "a", "prompt": "b"}', "twice"),
        (b"[" * 100_000, "nested"),
        (b"[]", "JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bodies(url, body, cause):
    assert cause in refusal(HTTP.post(url + COMPLETIONS, content=body))["message"]


def test_values_at_the_edge_of_pythons_stack(url):
    for depth in range(sys.getrecursionlimit() - 30, sys.getrecursionlimit()):
        for name in ("stop", "json_schema"):
            body = f'{{"{name}": {{"a": {"[" * depth}{"]" * depth}}}}}'
            refusal(HTTP.post(url + COMPLETIONS, content=body))


def test_a_body_as_an_editor_saves_it(url):
    text = '{\r\n"prompt": "é", "max_tokens": 1\r\n}\r\n'
    for encoding in ("utf-8-sig", "utf-16"):
        answer = HTTP.post(url + COMPLETIONS, content=text.encode(encoding)).json()
        assert answer["usage"]["prompt_tokens"] == 2


def test_a_body_past_the_limit(url):
    body = b'{"prompt": "a", "max_tokens": 1}'.ljust(limits.BODY_BYTES)
    assert HTTP.post(url + COMPLETIONS, content=body).status_code == 200
    refusal(HTTP.post(url + COMPLETIONS, content=body + b" "), 413)
    refusal(HTTP.post(url + COMPLETIONS, content=iter([body] * 3)), 413)  # with no stated length


@pytest.mark.parametrize(
    ("route", "fields", "param", "cause"),
    [
        (COMPLETIONS, {"temprature": 1}, "temprature", "Did you mean temperature"),
        (COMPLETIONS, {"temperature": -1}, "temperature", "from 0 up"),
        (COMPLETIONS, {"stream": "yes"}, "stream", "true or false"),
        (COMPLETIONS, {"suffix": "end"}, "suffix", "cannot honour"),
        (COMPLETIONS, {"messages": HELLO}, "messages", CHAT),
        (COMPLETIONS, {"prompt": []}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt", "token ids"),
        (COMPLETIONS, {"prompt": [256]}, None, "out of range"),
        (COMPLETIONS, {"n": 3, "best_of": 2}, "n", "best_of"),
        (COMPLETIONS, {"n": 3, "beams": 2}, "n", "beams"),
        (COMPLETIONS, {"best_of": 2, "stream": True}, "best_of", "streamed"),
        (COMPLETIONS, {"stream_options": {"include_usage": True}}, "stream_options", "stream"),
        (COMPLETIONS, {"beams": 2, "temperature": 1}, None, "conflict"),
        (COMPLETIONS, {"logit_bias": {"1": 1, "01": 2}}, "logit_bias", "twice"),
        (COMPLETIONS, {"prefill": [999]}, "prefill", "out of range"),
        (COMPLETIONS, {"prefill": [98], "regex": "a+"}, "prefill", "does not allow 'b'"),
        (COMPLETIONS, {"prefill": [98], "echo": True}, "prefill", "conflict"),
        (COMPLETIONS, {"regex": "(", "stream": True}, None, "regex"),
        (CHAT, {"messages": []}, "messages", "list"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0]", "content"),
        (CHAT, {"messages": [{"role": "tool", "content": ""}]}, "messages[0].role", "one of"),
        (CHAT, {"messages": [HELLO[0] | {"name": 1}]}, "messages[0].name", "text"),
        (CHAT, {"messages": [HELLO[0] | {"name": "a" * 70_000}]}, "messages", "characters"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0]",
            "only text",
        ),
        (CHAT, {"tools": [{"type": "function"}]}, "tools", "cannot honour"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "cannot honour"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities", "cannot honour"),
        (CHAT, {"store": True}, "store", "cannot honour"),
        (CHAT, {"echo": True}, "echo", "cannot honour"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"max_completion_tokens": 4}, "max_tokens", "differ"),
        (CHAT, {"template": "{prompt}"}, None, "no template"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
        (
            CHAT,
            {"response_format": {"type": "json_object"}, "regex": "a"},
            "response_format",
            "conf",
        ),
        # Limits.
        (COMPLETIONS, {"n": 65}, "n", "64"),
        (COMPLETIONS, {"samples": 65}, "samples", "64"),
        (COMPLETIONS, {"beams": 33}, "beams", "32"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs", "20"),
        (COMPLETIONS, {"max_tokens": 16_385}, "max_tokens", "16,384"),
        (COMPLETIONS, {"max_tokens": 16_384, "n": 17}, "max_tokens", "262,144"),
        (COMPLETIONS, {"prompt": ["a"] * 257}, "prompt", "256"),
        (COMPLETIONS, {"prompt": ["a"] * 5, "n": 64}, "n", "256"),
        (COMPLETIONS, {"prompt": "a" * 100_000}, "prompt", "characters"),
        (
            COMPLETIONS,
            {"prompt": "a" * 9999, "template": "{prompt}" * 9999},
            "prompt",
            "characters",
        ),
        (COMPLETIONS, {"stop": ["a"] * 33}, "stop", "32"),
        (COMPLETIONS, {"examples": "a" * 257, "rank": "regex"}, "examples", "256"),
        (COMPLETIONS, {"ban_tokens": [1] * 1025}, "ban_tokens", "1,024"),
        (COMPLETIONS, {"max_tokens": 16_000, "overflow": "crop"}, "overflow", "2,097,152"),
        (
            COMPLETIONS,
            {"max_tokens": 16_000, "drugs": {"A": 1}, "drugs_shower": 1},
            "drugs_shower",
            "2,097,152",
        ),
        (COMPLETIONS, {"max_tokens": 16_000, "logprobs": 20}, "logprobs", "262,144"),
        (COMPLETIONS, {"max_tokens": 16_000, "n": 3, "explain": True}, "explain", "262,144"),
        (COMPLETIONS, {"max_tokens": 300, "rank": "mbr", "samples": 64}, "rank", "1,048,576"),
        (CHAT, {"messages": HELLO * 1025}, "messages", "1,024"),
        (CHAT, {"messages": HELLO * 30}, "messages", "context is 160"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_fields(url, route, fields, param, cause):
    error = refusal(post(url, route, **fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert cause in error["message"]
    assert len(error["message"]) < 400


@pytest.mark.parametrize("route", SOUND)
def test_every_field_of_openais_is_known_and_may_be_null(url, route):
    optional = OPENAIS[route].keys() - SOUND[route].keys()
    assert post(url, route, **dict.fromkeys({*optional, *FIELDS} - {"max_tokens"})).is_success
    for name in optional:
        assert refusal(post(url, route, **{name: [[]]}))["code"] != "unknown_parameter", name


def test_values_that_ask_for_nothing(url):
    idle = {"tools": [], "tool_choice": "none", "store": False, "modalities": ["text"], "user": "u"}
    idle |= {"logprobs": False, "stop": [], "processors": [], "metadata": {"a": "b"}, "n": 1}
    hints = {"service_tier": "flex", "prompt_cache_retention": "24h", "model": "", "stop": [""]}
    hints |= {"prompt_cache_options": {"ttl": "30m"}}
    for route in SOUND:
        answers = [post(url, route, seed=1, **fields).json() for fields in ({}, idle, hints)]
        choices = [each["choices"][0] | {"timing": None} for each in answers]
        assert choices[1:] == choices[:1] * 2


def test_no_value_of_any_field_is_a_server_error(url):
    values = [0, -1, 10**30, 1e308, 1e-320, True, "", "a", [], [10**30], [[1, 1]], {"1": 1e308}]
    needs = {"dry": 1, "xtc": 1, "smoothing": 1, "dynatemp": [0, 1], "muse": 0.5, "mirostat": 1}
    needs |= {"drugs": {"A": 1}, "draft": "lookup"}
    with httpx.Client(trust_env=False) as http:
        for name in {**FIELDS, **OPENAIS[COMPLETIONS], "prefill": None}:
            method = {k: v for k, v in needs.items() if name.startswith(k)}
            method |= {"repetition_penalty": 2} if name == "penalty_window" else {}
            for value in values:
                body = SOUND[COMPLETIONS] | {"explain": True} | method | {name: value}
                response = http.post(url + COMPLETIONS, json=body)
                assert response.status_code in (200, 400, 404), body
                assert "server_error" not in response.text, body


def test_no_field_names_a_file_or_code(url, tiny_folder, tmp_path):
    ran, code = tmp_path / "ran", tmp_path / "code.py"
    code.write_text(f"open({str(ran)!r}, 'w')\ndef f(*_): return [0]")
    (schema := tmp_path / "schema.json").write_text('{"const": 1}')
    (grammar := tmp_path / "grammar.gbnf").write_text('root ::= "a"')
    for fields in (
        *({name: f"{code}:f"} for name in ("rank", "utility", "processors", "code")),
        *({"draft": name} for name in ("self", "head", str(tiny_folder))),
        {"processors": [f"{code}:f"]},
        {"grammar": str(grammar)},
        {"json_schema": str(schema)},
        {"json_schema": {"$ref": schema.as_uri()}},
        {"tokenizer": "bytes"},
    ):
        refusal(post(url, COMPLETIONS, **fields))
    refusal(post(url, COMPLETIONS, model=str(tiny_folder)), 404)
    assert not ran.exists()


def test_other_routes_and_methods(url):
    refusal(HTTP.post(f"{url}/v1/embeddings"), 404)
    refusal(HTTP.get(f"{url}/docs"), 404)
    refusal(wrong := HTTP.get(url + COMPLETIONS), 405)
    assert wrong.headers["allow"] == "POST"


def test_an_offer_of_http_2_is_declined_in_silence(url, caplog):
    """Java's own client makes one with every request."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert HTTP.post(url + COMPLETIONS, json=SOUND[COMPLETIONS], headers=offer).is_success
    assert not caplog.text


def test_hosts_and_origins(model):
    with serving(model, hosts=["Models.example"]) as url:
        port = url.rpartition(":")[2]
        for host in (f"localhost:{port}", f"[::1]:{port}", "models.EXAMPLE", f"127.0.0.1:{port}"):
            headers = {"Host": host, "Origin": f"http://{host}"}
            assert HTTP.get(f"{url}/v1/models", headers=headers).is_success
        for host in ("other.example", "localhost.other.example", "a@localhost", "localhost/a", "["):
            for path in ("/", "/v1/models"):
                error = refusal(HTTP.get(url + path, headers={"Host": host}), 403)
                assert error["code"] == "unknown_host"
        for origin in ("http://other.example", "null", "http://127.0.0.1:1", f"{url}.example"):
            for method in ("POST", "OPTIONS"):
                response = HTTP.request(method, url + COMPLETIONS, headers={"Origin": origin})
                assert refusal(response, 403)["code"] == "foreign_origin"
                assert "access-control-allow-origin" not in response.headers


def test_the_api_key(model):
    with serving(model, api_key="sesame") as url:
        assert client_of(url, "sesame").models.list().data
        with pytest.raises(openai.AuthenticationError):
            client_of(url, "sesam").models.list()
        for value in (b"sesame", b"Basic sesame", b"Bearer", b"Bearer \xe9"):
            refusal(HTTP.get(f"{url}/v1/models", headers={"Authorization": value}), 401)
        for path in ("/metrics", "/playground/model", "/v1/models/tiny"):
            refusal(HTTP.get(url + path), 401)
        refusal(post(url, COMPLETIONS), 401)
        assert HTTP.get(f"{url}/health").json() == {"status": "ok"}
        assert HTTP.get(url).is_success


@pytest.mark.parametrize(
    ("error", "status", "cause"), [(MemoryError, 503, "memory"), (OutsideTableError, 500, "table")]
)
def test_a_step_that_fails_is_no_fault_of_the_request(model, url, error, status, cause):
    """Clients try a 5xx again, and never a 400."""

    def fail(*_):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model._speaker.scheduler, "_run", fail)
        found = refusal(post(url, COMPLETIONS), status)
    assert (found["type"], cause in found["message"]) == ("server_error", True)
    assert post(url, COMPLETIONS).is_success


@LEGACY_ROUTE
def test_a_diverged_model_is_the_servers_fault(tiny_copy):
    models.edit_tensors(tiny_copy, lambda tensors: tensors["model.norm.weight"].fill(3e38))
    with serving(dunnock.load(tiny_copy, "bytes", threads=1)) as url:
        assert "NaN" in refusal(post(url, COMPLETIONS), 500)["message"]
        with pytest.raises(openai.APIError, match="NaN"):
            list(client_of(url).completions.create(model="tiny", prompt="a", stream=True))
