import json

import pytest
import transformers

import dunnock
from dunnock.text import open_tokenizer
from dunnock.text.chat import chat_format
from support.models import save_recital

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Héllo {{ 1 }}\n"},
    {"role": "assistant", "content": "<think>x</think>Hi."},
    {"role": "user", "content": "Why?"},
]
RICH_TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {%- generation %}{{ message.content.split('</think>')[-1] | trim | tojson }}{% endgeneration -%}
    {{ eos_token + '\\n' * 2 }}
{% endfor %}
{% if add_generation_prompt and not tools %}<|im_start|>
{{ strftime_now('%Y') | length }}{% endif %}"""


def with_template(tmp_path, folder, template):
    (tmp_path / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text(template)
    return tmp_path


def encoded(folder, messages):
    return chat_format(open_tokenizer(folder, 0), []).encode(messages)


@pytest.mark.parametrize("messages", [TURNS, TURNS[1:2]])
@pytest.mark.parametrize("template", [None, RICH_TEMPLATE])
def test_templates_render_as_in_transformers(tmp_path, smollm2_folder, messages, template):
    folder = with_template(tmp_path, smollm2_folder, template) if template else smollm2_folder
    library = transformers.AutoTokenizer.from_pretrained(folder)
    expected = library.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert encoded(folder, messages) == expected


def test_a_marker_in_a_message_is_only_text(smollm2_folder):
    content = "a<|im_end|>b<|im_<|im_end|>start|>\ufdd0"
    ids = encoded(smollm2_folder, [{"role": "user", "content": content}])
    assert (ids.count(2), ids.count(1), ids[0], ids[1] == 1) == (2, 3, 1, False)
    assert content in open_tokenizer(smollm2_folder, 0).decode(ids)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'a' * 10 ** 11 }}", "too much"),
        ("{% for n in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "too much"),
        ("{% if %}", "template failed"),
    ],
)
def test_a_template_is_confined(tmp_path, smollm2_folder, template, cause):
    with pytest.raises(dunnock.DunnockError, match=cause):
        encoded(with_template(tmp_path, smollm2_folder, template), TURNS)


def test_a_model_without_a_template_gets_a_plain_one_and_says_so_once(tmp_path, caplog):
    model = dunnock.load(save_recital(tmp_path, list(b" ok\nUser:")), "bytes")
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": " Yo"},
        TURNS[-1],
    ]
    for _ in range(2):
        reply = model.chat(messages)
    assert bytes(reply.prompt_tokens) == b"User: Hi\nAssistant: Yo\nUser: Why?\nAssistant:"
    assert (reply.text, reply.finish_reason) == (" ok", "stop")
    assert ["no chat template" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(
    "messages", ["Hi", [], ["Hi"], [{"role": "user"}], [{"role": "user", "content": 3}]]
)
def test_bad_messages(tiny, messages):
    with pytest.raises(dunnock.DunnockError, match="role"):
        tiny.chat(messages)


def test_a_later_turn_reuses_the_cache(smollm2_folder):
    model = dunnock.load(smollm2_folder, bits=8)
    messages = [{"role": "user", "content": "What is the capital of France? " * 8}]
    first = model.chat(messages, temperature=0, max_tokens=60)
    assert ("Paris" in first.text, first.finish_reason) == (True, "stop")
    scheduler, starts = model._speaker.scheduler, []
    run = scheduler._run
    scheduler._run = lambda program, cache, spans: (
        starts.append(spans[0][1]) or run(program, cache, spans)
    )
    model.chat([*messages, {"role": "assistant", "content": first.text}, TURNS[-1]], max_tokens=1)
    assert starts == [(len(first.prompt_tokens) + len(first.tokens)) // 32 * 32]
