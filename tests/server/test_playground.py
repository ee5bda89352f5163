"""The playground's page, in Chromium, against a real server."""

import contextlib
import json
import math
import os
import re
import time

import pytest
import tokenizers
from playwright.sync_api import expect

import dunnock
from dunnock.options import FIELDS
from support import browsing, models, needs
from support.browsing import in_shell
from support.commands import started
from support.serving import serving, wait_until

END = 0
A, B, C, D, X, Y = b"abcdxy"
# After "a" the model gives b, x, y and the end these probabilities.
SHARES = {B: 0.6, X: 0.3, Y: 0.095, END: 0.005}
FORKS = {
    None: {A: 0},
    A: {token: math.log(share) for token, share in SHARES.items()},
    B: {C: 0},
    C: {END: 0},
    X: {D: 0},
    D: {END: 0},
}


@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as opened:
        yield opened


@pytest.fixture
def visit(browser):
    """Serves a model, or a folder with the tokenizer "bytes", and opens its playground."""
    with contextlib.ExitStack() as stack:

        def open_page(model, screen=browsing.DESKTOP, **settings):
            if not isinstance(model, dunnock.Model):
                model = dunnock.load(model, "bytes", threads=1)
            url = stack.enter_context(serving(model, **settings))
            return stack.enter_context(browsing.visiting(browser, url, **screen))

        yield open_page


@pytest.fixture
def forks(tmp_path):
    return models.save_chain(tmp_path / "forks", FORKS, eos_token_id=END)


def reciting(tmp_path, text):
    """A model that says this text, whose bytes are all different, and ends."""
    return models.save_recital(tmp_path / "recital", [*text.encode(), END], eos_token_id=END)


def test_the_page_shows_the_models_text_with_every_token(visit, tiny):
    """Random bytes hold broken characters, control characters and marks of direction."""
    ground = visit(tiny)
    expected = tiny.generate("Hi", seed=2**64 - 1, max_tokens=1200, top_k=0, temperature=3)
    typed = {"seed": 2**64 - 1, "max_tokens": 1200, "top_k": 0, "temperature": 3}
    assert ground.run("Hi", **typed) == [expected.text]
    assert "".join(ground.tokens().all_text_contents()) == expected.text
    expect(ground.pane()).to_contain_text(re.compile(rf"1,200\stokens.*seed\s{2**64 - 1}"))
    expect(ground.tokens().last).to_be_in_viewport()
    ground.tokens().last.press("Home")
    expect(ground.tokens().first).to_be_in_viewport()


def test_a_token_shows_its_alternatives_and_what_cut_them(visit, forks):
    ground = visit(forks)
    assert ground.run("?", temperature=1, top_k=3, min_p=0.25, seed=1, logprobs=4) == ["abc"]
    bands = ground.tokens().evaluate_all("(all) => all.map((each) => each.dataset.band)")
    assert bands == ["0", "1", "0", "0"]
    ground.tokens().nth(1).click()
    labels = ground.panel.locator(".contender").evaluate_all("(all) => all.map((b) => b.ariaLabel)")
    assert labels == [
        "Continue from b: model 60.0%, chance 66.7%",
        "Continue from x: model 30.0%, chance 33.3%",
        "Continue from y: model 9.5%, cut by min_p",
        r"Continue from \u{0}: model 0.5%, cut by top_k",
    ]
    expect(ground.panel.locator(".stages li")).to_have_text(
        ["Tokens left after", "top_k 3", "min_p 2"]
    )
    ground.page.locator("h1").click()
    expect(ground.panel).to_be_hidden()


def test_continuing_from_another_token_and_going_back(visit, forks):
    ground = visit(forks)
    assert ground.run("?", temperature=0) == ["abc"]
    ground.choose(1, "x")
    assert ground.texts() == ["axd"]
    expect(ground.pane().locator(".picked")).to_have_text("x")
    answer = json.loads(in_shell(ground.copied_command()))
    assert answer["choices"][0]["text"] == "d"
    ground.choose(1, r"\u{0}")  # a stop token ends the text, and is not fed
    assert ground.texts() == ["a"]
    for before in ("axd", "abc"):
        ground.button("Undo").click()
        assert ground.texts() == [before]
    expect(ground.button("Undo")).to_be_hidden()


def test_a_character_of_several_tokens_is_whole_and_each_can_be_changed(visit, tmp_path):
    first, acute, grave = *"é".encode(), "è".encode()[1]
    steps = {None: {first: 0, X: -2}, first: {acute: 0, grave: -1}}
    steps |= {acute: {A: 0}, grave: {B: 0}, X: {C: 0}} | {n: {END: 0} for n in (A, B, C)}
    ground = visit(models.save_chain(tmp_path / "accents", steps, eos_token_id=END))
    assert ground.run("?", temperature=0) == ["éa"]
    joint = 1 / (1 + math.exp(-2)) / (1 + math.exp(-1))
    expect(ground.tokens().first).to_have_accessible_name(f"é, {joint:.1%}")
    ground.choose(0, r"\xa8")
    assert ground.texts() == ["èb"]
    ground.tokens().first.click()
    ground.panel.get_by_role("button", name="Continue from x:").first.click()
    ground.wait()
    assert ground.texts() == ["xc"]
    ground.choose(0, r"\xc3")  # half a character, which the model finishes
    assert ground.tokens().all_text_contents() == ["é", "a", ""]


def test_text_stays_text(visit, tmp_path):
    said, typed = "<img src=x\nON/>&", '<b onclick="alert(1)">bold</b>'
    ground = visit(reciting(tmp_path, said), name=typed)
    ground.chat()
    assert ground.run(typed, temperature=0) == [said]
    expect(ground.pane().locator(".asked")).to_have_text(typed)
    expect(ground.page.locator("#model-name")).to_have_text(typed)
    ground.run("again", ban_tokens=json.dumps(typed))
    expect(ground.pane().get_by_role("alert")).to_contain_text("<b onclick")
    assert ground.page.locator("main img, main b, header b").count() == 0
    with pytest.raises(Exception, match="TrustedHTML"):
        ground.page.evaluate("document.body.innerHTML = '<b>'")
    ground.faults.clear()


def test_tokens_that_a_stop_string_cuts_are_shown_apart(visit, tmp_path):
    ground = visit(reciting(tmp_path, "ab\ncd"))
    assert ground.run("?", temperature=0, stop=r'"zz", "\nc"') == ["ab"]
    marks = ground.pane().locator(".unsaid").evaluate_all("(all) => all.map((t) => t.dataset.mark)")
    assert marks == ["↵", "c"]


def test_a_healed_token_shows_only_what_it_adds(visit, tmp_path):
    names = ["a", "?", "ab", "ac", "d", "e"]
    steps = {None: {2: 0, 3: -1}, 2: {4: 0}, 3: {5: 0}}
    folder = models.save_chain(tmp_path / "words", steps, vocabulary=len(names))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    ground = visit(dunnock.load(folder))
    ground.run("?a", temperature=0, heal="on", max_tokens=2)
    assert ground.tokens().all_text_contents() == ["b", "d"]
    ground.choose(0, "ac")
    assert ground.tokens().all_text_contents()[:2] == ["c", "e"]


def test_right_to_left_text(visit, tmp_path):
    alef = "א".encode()
    steps = {None: {alef[0]: 0}, alef[0]: {alef[1]: 0}}
    ground = visit(models.save_chain(tmp_path / "hebrew", steps))
    assert ground.run("שלום ", temperature=0, max_tokens=6) == ["אאא"]
    first, second, _ = (token.bounding_box()["x"] for token in ground.tokens().all())
    assert first > second > ground.pane().bounding_box()["width"] / 2
    ground.tokens().first.press("ArrowLeft")
    expect(ground.tokens().nth(1)).to_be_focused()


def test_by_keyboard_alone(visit, forks):
    ground = visit(forks, defaults={"temperature": 0})
    keys = ground.page.keyboard
    expect(ground.page.get_by_role("textbox", name="Prompt")).to_be_focused()
    keys.type("?")
    keys.press("Control+Enter")
    expect(ground.tokens()).to_have_count(4)
    for key, place in [("Shift+Tab", 0), ("End", 3), ("Home", 0), ("ArrowRight", 1)]:
        keys.press(key)
        expect(ground.tokens().nth(place)).to_be_focused()
    expect(ground.focused()).to_have_css("outline-style", "solid")
    keys.press("Tab")  # the whole text is one stop, and remembers its place
    expect(ground.prompt).to_be_focused()
    for key in ("Shift+Tab", "Enter", "ArrowRight"):
        keys.press(key)
    expect(ground.panel).to_have_accessible_name("Token 3")
    keys.press("Escape")
    expect(ground.panel).to_be_hidden()
    expect(ground.tokens().nth(2)).to_be_focused()
    for key in ("ArrowLeft", "Space", "ArrowDown", "Enter"):
        keys.press(key)
    ground.wait()
    assert ground.texts() == ["axd"]
    expect(ground.focused()).to_have_text("x")


def test_arrows_move_between_lines(visit, tmp_path):
    ground = visit(reciting(tmp_path, "123\n456"))
    ground.run("?", temperature=0, template="{prompt}?")
    ground.tokens().nth(1).press("ArrowDown")
    expect(ground.focused()).to_have_text("5")
    ground.page.keyboard.press("ArrowUp")
    expect(ground.focused()).to_have_text("2")


def test_two_sides_share_a_seed_and_keep_their_own_conversations(visit, tiny):
    ground = visit(tiny)
    ground.chat()
    expect(ground.page.locator("#mode-note")).to_contain_text("no chat template")
    (first,) = ground.run("One", max_tokens=8)
    ground.compare()
    ground.set("B", temperature=3, logprobs=2)
    ground.run("Two")
    seed = int(ground.pane().locator(".figures").last.text_content().split()[-1])
    roles = {"One": "user", first: "assistant", "Two": "user"}
    messages = [{"role": role, "content": content} for content, role in roles.items()]
    for side, options in {"A": {}, "B": {"temperature": 3}}.items():
        reply = tiny.chat(messages, max_tokens=8, seed=seed, **options).text
        assert ground.texts(side) == [first, reply]
    assert json.loads(in_shell(ground.copied_command("B")))["choices"][0]["message"] == {
        "role": "assistant",
        "content": reply,
        "refusal": None,
    }
    before = ground.texts()
    assert len(ground.run("", seed=1)) == 2  # an empty message asks again
    ground.pane().get_by_role("button", name="Undo").click()
    assert ground.texts() == before


def test_samples_beams_and_ranking(visit, tiny):
    ground = visit(tiny)
    options = {"samples": 3, "seed": 5, "max_tokens": 9}
    assert ground.run("Hi", **options) == [c.text for c in tiny.candidates("Hi", **options)]
    assert ground.run("Hi", rank="mbr") == [tiny.generate("Hi", rank="mbr", **options).text]
    ground.button("Reset").click()
    best = tiny.generate("Hi", beams=3, max_tokens=9).text
    assert ground.run("Hi", beams=3, max_tokens=9) == [best]
    assert "".join(ground.tokens().all_text_contents()) == best


def test_stop_keeps_the_text_so_far_and_frees_the_server(visit, tiny):
    def slowly(ids, logits):
        time.sleep(0.05)
        return logits

    ground = visit(tiny, defaults={"processors": (slowly,), "max_tokens": 16000})
    for stop in (ground.button("Stop").click, lambda: ground.page.keyboard.press("Escape")):
        ground.start("Hi")
        ground.tokens().first.wait_for()
        stop()
        expect(ground.pane().locator(".figures").first).to_contain_text("Stopped")
        wait_until(lambda: not tiny._speaker.scheduler.jobs)
        assert ground.texts()[0]


def test_the_form_shows_the_defaults_in_force_and_offers_only_data(visit, tiny):
    ground = visit(tiny, defaults={"top_k": 7, "stop": ("\n", "x")})
    expect(ground.field("top_k")).to_have_attribute("placeholder", "7")
    expect(ground.field("stop")).to_have_attribute("placeholder", r'"\n", "x"')
    expect(ground.field("mirostat")).to_be_hidden()
    names = ground.page.locator(".option label").all_text_contents()
    assert sorted(names) == sorted(FIELDS.keys() - {"processors", "explain"})
    assert ground.field("draft").locator("option").all_text_contents() == ["(none)", "lookup"]
    ground.set(mirostat=2)
    expect(ground.field("top_k")).to_have_attribute("placeholder", "0")
    ground.set(top_p=0.5)
    expect(ground.page.locator("#conflict")).to_contain_text("mirostat=2 and top_p=0.5 conflict")
    ground.page.get_by_label("Find a setting").fill("DRY-b")
    expect(ground.page.locator("#rest label:visible")).to_have_text(["dry_base", "dry_breakers"])


def test_values_are_read_as_people_type_them(visit, tiny):
    ground = visit(tiny)
    typed = {
        "temperature": " 0,5 ",
        "stop": "[END]",
        "ban_tokens": '13, "a"',
        "logit_bias": '"66": 2, "z": -1.5',
        "drugs": '{"A": 0.1}',
        "drugs_shape": "[0, 0], [0.3, 1]",
        "order": '["logit_bias", "top_k", "temperature"]',
        "heal": "on",
    }
    options = {
        "temperature": 0.5,
        "stop": ["[END]"],
        "ban_tokens": [13, "a"],
        "logit_bias": {"66": 2, "z": -1.5},
        "drugs": {"A": 0.1},
        "drugs_shape": [[0, 0], [0.3, 1]],
        "order": ["logit_bias", "top_k", "temperature"],
        "heal": True,
    }
    with ground.page.expect_request("**/v1/completions") as asked:
        texts = ground.run("Hi", **typed, seed=1, max_tokens=20)
    assert options.items() <= asked.value.post_data_json.items()
    options["logit_bias"] = {66: 2, "z": -1.5}
    assert texts == [tiny.generate("Hi", **options, seed=1, max_tokens=20).text]


def test_errors_are_shown_and_nothing_typed_is_lost(visit, tiny):
    ground = visit(tiny)
    ground.chat()
    ground.run("long " * 50)
    expect(ground.pane().get_by_role("alert")).to_contain_text("context is 160 tokens")
    expect(ground.prompt).to_have_value("long " * 50)
    ground.set(dry="1,000")
    ground.page.locator("#more summary").click()
    ground.start("Hi")
    expect(ground.field("dry")).to_be_focused()
    expect(ground.field("dry")).to_have_accessible_description(re.compile("dry takes a finite"))
    assert len(ground.run("Hi", dry="", max_tokens=3)) == 1  # the failed turn is gone
    ground.page.context.set_offline(True)
    ground.run("Still there?")
    expect(ground.pane().get_by_role("alert")).to_contain_text("The server did not answer")


def test_an_error_in_the_middle_of_a_text(visit, forks):
    def diverging(ids, logits):
        return logits * math.nan if ids[-1] == C else logits

    ground = visit(forks, defaults={"processors": (diverging,)})
    assert ground.run("?", temperature=0) == ["abc"]
    expect(ground.pane().get_by_role("alert")).to_contain_text("returned nan")
    ground.run("?", regex="ab")
    ground.choose(1, "x")
    expect(ground.pane().get_by_role("alert")).to_contain_text("does not allow 'x'")
    ground.button("Undo").click()
    assert ground.texts() == ["ab"]


def test_the_key_is_asked_for_and_is_in_no_command(visit, forks):
    ground = visit(forks, api_key="s3cret")
    key = ground.page.get_by_label("API key", exact=True)
    key.fill("wrong")
    key.press("Enter")
    expect(ground.page.get_by_text("refused that key")).to_be_visible()
    key.fill(" s3cret ")
    key.press("Enter")
    expect(ground.prompt).to_be_visible()
    ground.page.reload()
    assert ground.run("?", temperature=0) == ["abc"]
    command = ground.copied_command()
    assert "s3cret" not in command
    answer = in_shell(command, env=os.environ | {"DUNNOCK_API_KEY": "s3cret"})
    assert json.loads(answer)["choices"][0]["text"] == "abc"


def test_the_copied_command_gives_the_same_text(browser, tiny_folder):
    flags = "--tokenizer", "bytes", "--bits", 8, "--set", "context=90", "--top-k", 9, "--port", 0
    prompt = '-it\'s "$HOME" `id` \\ !é\n*'
    with started("serve", tiny_folder, *flags, "--threads", 1, "--quiet") as server:
        try:
            url = server.stdout.readline().decode().split()[-1]
            with browsing.visiting(browser, url) as ground:
                (text,) = ground.run(prompt, max_tokens=120, frequency_penalty=-0.05)
                assert in_shell(ground.copied_command()) == f"{prompt}{text}\n"
                ground.chat()
                ground.page.get_by_text("System message").click()
                ground.page.get_by_role("textbox", name="System message").fill("Don't.")
                (text,) = ground.run("Hi", grammar="root ::= [a-z']{12}\n")
                assert len(text) == 12
                assert in_shell(ground.copied_command()) == f"{text}\n"
        finally:
            server.terminate()


@pytest.mark.parametrize("name", ["irex-prefix", "qa-p", "nanogpt-char", "nanochat-2026-03"])
def test_each_token_has_its_own_part_of_the_text(visit, name):
    """Default beams, templates, tokenizers that add spaces, characters, and no start token."""
    folder = needs.shared(f"checkpoints/{name}")
    expected = json.loads((folder / "expected.json").read_text())
    model = dunnock.load(folder / expected["load"]["path"], settings=expected["load"].get("set"))
    ground, prompt = visit(model), expected["prompt"]
    completion = model.generate(prompt, seed=1, max_tokens=24)
    assert ground.run(prompt, seed=1, max_tokens=24) == [completion.text]
    shown = [text.strip() for text in ground.tokens().all_text_contents()]
    spelled = [model.tokenizer.decode([token]) for token in completion.tokens]
    assert shown[: len(spelled)] == [text.strip().removeprefix("##") for text in spelled]
    is_templated = name in ("irex-prefix", "qa-p")
    expect(ground.pane().locator(".asked" if is_templated else ".prompt")).to_have_text(prompt)
    ground.tokens().nth(2).click()
    ground.panel.locator("[aria-current]").click()  # the same token leads to the same text
    ground.wait()
    assert ground.texts()[0].startswith(model.tokenizer.decode(completion.tokens[:3]))


_CONTRASTS = """() => {
    const light = (colour) => {
        const [r, g, b] = colour.match(/[\\d.]+/g).map((n) => n / 255).map(
            (n) => n <= 0.04045 ? n / 12.92 : ((n + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const ground = (node) => {
        const colour = getComputedStyle(node).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? ground(node.parentElement) : colour;
    };
    const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
    return [...document.body.querySelectorAll(":not(:disabled)")]
        .filter((node) => node.checkVisibility() && hasText(node))
        .map((node) => [light(getComputedStyle(node).color), light(ground(node))])
        .map(([a, b]) => Math.max(a / b, b / a));
}"""


@pytest.mark.parametrize(("scheme", "ink"), [("light", "30, 34, 38"), ("dark", "233, 232, 227")])
def test_text_is_readable_and_no_band_is_told_by_colour_alone(visit, forks, scheme, ink):
    ground = visit(forks, {"color_scheme": scheme})
    ground.compare()
    ground.run("?", temperature=0)
    ground.tokens().nth(1).click()
    expect(ground.tokens().first).to_have_css("color", f"rgb({ink})")
    contrasts = ground.page.evaluate(_CONTRASTS)
    assert len(contrasts) > 50
    assert min(contrasts) >= 4.5
    lines = ground.page.locator("#legend li").evaluate_all(
        """(all) => all.map((each) => getComputedStyle(each))
            .map((style) => style.textDecorationLine + style.textDecorationStyle)"""
    )
    assert len(set(lines)) == 5


def test_on_a_phone(visit, tiny):
    ground = visit(tiny, browsing.PHONE, name="a-very-long-name-" * 9)
    ground.compare()
    ground.button("Settings").tap()
    ground.set(max_tokens=150, regex="[a-z]+")
    assert ground.page.locator("#settings").evaluate("(s) => s.scrollWidth <= s.clientWidth")
    ground.button("Settings").tap()
    ground.start("Hi")
    ground.wait()
    for part in (ground.pane("A"), ground.pane("B"), ground.button("Run")):
        expect(part).to_be_in_viewport(ratio=1)
    ground.tokens().last.tap()
    expect(ground.panel).to_be_in_viewport(ratio=1)
    token = ground.tokens().last.bounding_box()
    assert token["y"] + token["height"] <= ground.panel.bounding_box()["y"]
    assert ground.page.evaluate("document.documentElement.scrollWidth") == 360
