"""An empty prompt has a clear answer, and never harms the next request."""

import pytest

import dunnock
from support.models import save_recital
from support.serving import HTTP, refusal, serving


def complete(url, prompt, **fields):
    return HTTP.post(f"{url}/v1/completions", json={"prompt": prompt, "max_tokens": 3, **fields})


def test_it_begins_at_the_start_token(tmp_path):
    folder = save_recital(tmp_path, list(b"abcd"), bos_token_id=ord("a"))
    with serving(dunnock.load(folder, "bytes")) as url:
        answer = complete(url, "").json()
    assert (answer["choices"][0]["text"], answer["usage"]["prompt_tokens"]) == ("bcd", 1)


@pytest.mark.parametrize("stream", [False, True])
def test_it_is_refused_where_there_is_none(tmp_path, stream):
    with serving(dunnock.load(save_recital(tmp_path, list(b"abcd")), "bytes")) as url:
        for prompt in ("", ["x", ""]):
            assert "no start token" in refusal(complete(url, prompt, stream=stream))["message"]
        assert complete(url, "x").json()["choices"][0]["text"] == "abc"
