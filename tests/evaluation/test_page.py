"""The commands that the manual's page shows really run."""

import re
import shlex
from pathlib import Path

from support import evaluating, originals

PAGE = (Path(__file__).parents[2] / "docs/evaluation.md").read_text()
COMMANDS = [shlex.split(line) for line in re.findall(r"^dunnock eval (.*)", PAGE, re.MULTILINE)]


def test_the_pages_commands(run_eval, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step, name in enumerate(("ckpt_1.pt", "ckpt_2.pt", "best.pt"), 1):
        originals.save_nanogpt(tmp_path / "out" / name, iter_num=step)
    originals.save_meta(tmp_path / "meta.pkl", [*map(chr, range(253)), *"東京🙂"])
    Path("val.txt").write_text(evaluating.prose(30))
    Path("sums.csv").write_text("prompt,answer\n1+1=,2\n")
    task = evaluating.save_tasks(tmp_path / "tasks") / "local_choice.yaml"
    task.write_text(task.read_text().replace("local_choice", "my_task"))

    on_files = [words for words in COMMANDS if "--harness" not in words]
    labels = "Bits per byte", "Mean KL", "Exact match", "Checkpoint"
    for words, label in zip(on_files, labels, strict=True):
        status, output, errors = run_eval(*words)
        assert (status, label in output) == (0, True), errors
    assert Path("curve.png").exists()
    done = evaluating.without_pytorch([w for w in COMMANDS if w not in on_files], tmp_path)
    first, second = re.findall(r"^\|my_task.*", done.stdout, re.MULTILINE)
    assert first == second
