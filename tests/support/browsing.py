"""The playground in a real Chromium, used as a person uses it."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from support.needs import unavailable

DESKTOP = {"viewport": {"width": 1280, "height": 760}}
PHONE = {"viewport": {"width": 360, "height": 680}, "is_mobile": True, "has_touch": True}
_PATIENCE = 60_000  # milliseconds

expect.set_options(timeout=_PATIENCE)


@contextlib.contextmanager
def chromium():
    """Keep it for a module at most: while it is open, this thread cannot use `asyncio.run`."""
    path = shutil.which("chromium") or unavailable("needs Chromium (`chromium` on Debian)")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=["--disable-gpu"]) as browser,
    ):
        yield browser


@contextlib.contextmanager
def visiting(browser, url, **settings):
    """Fails if the page throws, breaks its security policy, or asks any other server."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions, **DESKTOP | settings) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(_PATIENCE)

        def on_message(message):  # the browser itself logs each refusal by the server
            if message.type == "error" and "Failed to load resource" not in message.text:
                faults.append(message.text)

        page.on("console", on_message)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda asked: asked.url.startswith(url) or faults.append(asked.url))
        page.goto(url)
        yield Playground(page, faults)
        assert not faults


def in_shell(command, **settings):
    """What a command prints, with `dunnock` standing for that of this Python."""
    if command.startswith("curl ") and not shutil.which("curl"):
        unavailable("needs curl")
    script = f'dunnock() {{ "$0" -m dunnock "$@"; }}\n{command}'
    done = subprocess.run(
        ["sh", "-c", script, Path(sys.executable)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=120,
        check=False,
        **settings,
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


class Playground:
    def __init__(self, page, faults):
        self.page, self.faults = page, faults
        self.panel = page.locator("#panel")
        self.prompt = page.locator("#prompt")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def pane(self, side="A"):
        return self.page.get_by_role("region", name=f"Output {side}")

    def tokens(self, side="A"):
        return self.pane(side).locator(".token")

    def texts(self, side="A"):
        """Each answer, without the prompt that it continues."""
        return (
            self.pane(side)
            .locator(".text")
            .evaluate_all(
                """(texts) => texts.map((text) =>
                text.textContent.slice(text.querySelector(".prompt")?.textContent.length))"""
            )
        )

    def field(self, name, side="A"):
        return self.page.locator(f"#{name}-{side}")

    def set(self, side="A", **typed):
        self.page.locator("#more").evaluate("(more) => { more.open = true; }")
        for name, value in typed.items():
            field = self.field(name, side)
            is_menu = field.evaluate("(field) => field.tagName === 'SELECT'")
            (field.select_option if is_menu else field.fill)(str(value))

    def chat(self):
        self.page.get_by_role("radio", name="Chat").check()

    def compare(self):
        self.page.get_by_label("Side by side").check()

    def start(self, prompt):
        self.prompt.fill(prompt)
        self.page.locator("#run").click()

    def wait(self):
        expect(self.page.locator("#stop")).to_be_disabled()

    def run(self, prompt, **typed):
        self.set(**typed)
        self.start(prompt)
        self.wait()
        return self.texts()

    def choose(self, place, spelling):
        """Continues from an alternative to the token at this place."""
        self.tokens().nth(place).click()
        self.panel.get_by_role("button", name=f"Continue from {spelling}:").last.click()
        self.wait()

    def copied_command(self, side="A"):
        self.pane(side).get_by_role("button", name="Command line").click()
        self.button("Copy").click()
        expect(self.page.locator("#copied")).to_have_text("Copied.")
        self.page.keyboard.press("Escape")
        return self.page.evaluate("navigator.clipboard.readText()")

    def focused(self):
        return self.page.locator(":focus")
