"""What the manual shows really runs."""

import re
import shlex
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import dunnock
from dunnock import families
from dunnock.backends.torch import best_gpu
from dunnock.cli.main import _parse
from dunnock.decoding.stages.table import STAGES
from support import originals
from support.commands import dunnock_command
from support.manual import option_table
from support.needs import shared
from support.own_model import save_project

DOCS = Path(__file__).parent.parent / "docs"
PAGES = [DOCS.parent / "README.md", DOCS.parent / "examples/README.md", *sorted(DOCS.glob("*.md"))]
STAND_INS = {"MODEL": "out", "HuggingFaceTB/SmolLM2-360M-Instruct": "out"}
SHORTENED = {
    "train-draft": ["--minutes", 0.02],
    "bench": ["--repeats", 1, "--prompt-tokens", 8, "-n", 2, "--sequences", 2],
}
PROJECTS = {
    "nanoGPT and nanoMoE": "checkpoints/nanogpt-char",
    "nanochat": "checkpoints/nanochat-2026-03",
    "nanochat-MoE": "checkpoints/nanochat-moe",
    "English to regex (irex)": "checkpoints/irex",
    "The QA transformer": "checkpoints/qa-p",
    "BitNet (floppyLLM)": "checkpoints/bitnet-a",
    "llama2.c": "data/stories260K",
    "LLMs from scratch": "checkpoints/rasbt",
    "The lecture GPT": "checkpoints/lecture-gpt",
    "Hugging Face": "data",
}
WORKED = re.findall(r"### (.*)\n\n```sh\n([^`]*)```", (DOCS / "checkpoints.md").read_text())


def example(page):
    return re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def commands_on(page):
    """The words of each, without `dunnock` and any comment."""
    blocks = re.findall(r"```(?:sh|console)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    lines = re.findall(r"^(?:\$ )?dunnock (.*)", "".join(blocks), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_every_page_is_in_the_readme():
    readme = PAGES[0].read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.fixture
def project(tmp_path):
    """The files that the pages speak of."""
    save_project(tmp_path)
    (tmp_path / "net.pt").rename(tmp_path / "model.pt")
    (tmp_path / "adapter.py").write_text(example("your-own-model.md"))
    originals.save_meta(tmp_path / "data/mine/meta.pkl", [chr(code) for code in range(256)])
    for step, name in enumerate(("out/early.pt", "out/ckpt.pt", "large/ckpt.pt", "small/ckpt.pt")):
        originals.save_nanogpt(tmp_path / name, config={"dataset": "mine"}, iter_num=step)
    (tmp_path / "prompts.csv").write_text("prompt\nROMEO\nJULIET\n")
    (tmp_path / "val.txt").write_text("To be, or not to be, that is the question.")
    return tmp_path


# The other pages' commands are run beside their features' tests.
@pytest.mark.parametrize(
    "page",
    [
        *("../README.md", "draft-heads.md", "drafts.md", "packs.md", "profiling.md"),
        *("quantisation.md", "reference.md", "your-own-model.md"),
    ],
)
def test_a_pages_commands(page, project, smollm2_folder):
    commands = commands_on(page)
    assert commands
    for words in commands:
        _parse(words)
        if words[0] == "serve":  # it never ends, and tests/server runs it
            continue
        words = [STAND_INS.get(word, word) for word in words] + SHORTENED.get(words[0], [])
        status, output, errors = dunnock_command(*words, stdin=b"Hello\n", cwd=project)
        assert status == 0, f"{words}: {output}{errors}"
        assert (project / words[words.index("-o") + 1]).exists() if "-o" in words else output


def test_the_readmes_python(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    exec(example("../README.md"), {})
    assert len(capsys.readouterr().out) == 101


def test_the_option_table_is_current():
    assert option_table() in (DOCS / "reference.md").read_text(), "see tests/support/manual.py"


@pytest.mark.usefixtures("gpt2_folder", "smollm2_folder")
@pytest.mark.parametrize("family", PROJECTS)
def test_each_familys_worked_command(family):
    for line in dict(WORKED)[family].splitlines():
        arguments = [*shlex.split(line)[1:], "-n", 32, "--seed", 0, "--no-stream"]
        status, output, errors = dunnock_command(*arguments, cwd=shared(PROJECTS[family]))
        assert status == 0, errors
        assert output.strip()


@pytest.mark.usefixtures("smollm2_folder")
def test_the_python_example(capsys):
    exec(example("reference.md"), {})
    assert len(capsys.readouterr().out.split()) > 20


@pytest.mark.usefixtures("smollm2_folder")
def test_the_gpu_example(capsys):
    exec(example("gpu.md"), {})
    backend, *words = capsys.readouterr().out.split()
    assert (backend, bool(words)) == ("torch" if best_gpu() else "native", True)


def test_the_guides_commands(tmp_path, smollm2_folder):
    guide = (DOCS / "decoding.md").read_text()
    (tmp_path / "bird.json").write_text(re.search(r"```json\n(.*?)```", guide, re.DOTALL)[1])
    lines = re.findall(r"^\$ dunnock run \$M (.*)", guide, re.MULTILINE)
    assert len(lines) > 10
    for line in lines:
        arguments = "run", smollm2_folder, *shlex.split(line), "-n", 3
        status, output, errors = dunnock_command(*arguments, cwd=tmp_path)
        assert (status, bool(output.strip())) == (0, True), errors


@pytest.mark.usefixtures("smollm2_folder")
def test_the_guides_processor(capsys):
    exec(example("decoding.md"), {})
    assert len(capsys.readouterr().out.split()) < 20


def test_the_examples_of_constraints(tiny):
    calls = example("constraints.md").splitlines()
    number, answer, bird = (eval(call, {"model": tiny}).text for call in calls)
    assert re.fullmatch(r" \d{3}-\d{4}", number)
    assert (answer in (" yes", " no"), bird in ('"wren"', '"dunnock"')) == (True, True)


@pytest.mark.usefixtures("smollm2_folder")
def test_the_example_of_a_draft(capsys):
    exec(example("drafts.md"), {})
    assert re.fullmatch(r"\d+ of \d+\n", capsys.readouterr().out)


def test_the_guide_gives_the_stages_in_their_order():
    assert " ".join(STAGES) in " ".join((DOCS / "decoding.md").read_text().split())


def test_the_example_family(tmp_path, monkeypatch):
    def forward(w, ids, n_head, block_size):
        def turn(x):
            (a, b), angle = x.chunk(2, -1), originals.angles(x, 10000)
            return torch.cat(
                [a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1
            )

        x = w("table.weight", 256, 24)[ids]
        ports = w.linear(w.layer_norm(x, "stack.0.norm1"), "stack.0.qkv", 72)
        q, k, v = ports.view(len(ids), 3, n_head, -1).unbind(1)
        x = x + w.linear(originals.attend(turn(q), turn(k), v).flatten(1), "stack.0.out", 24)
        inner = w.linear(w.layer_norm(x, "stack.0.norm2"), "stack.0.up", 96).relu()
        return w.linear(x + w.linear(inner, "stack.0.down", 24), "table", 256)

    family = types.ModuleType("mine")
    exec(example("adding-a-family.md"), vars(family))
    monkeypatch.setattr(families, "FAMILIES", (family,))
    original = originals.Original(forward, n_head=2, block_size=50)
    model = dunnock.load(originals.save_nanogpt(tmp_path / "ckpt.pt", original), "bytes")
    np.testing.assert_allclose(model.logits(range(50)), original.logits(range(50)), atol=2e-4)
