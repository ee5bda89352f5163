"""Child processes of a program that has already used its model."""

import multiprocessing
import os
import pickle
import subprocess
import sys

import pytest

import dunnock

PROGRAM = """
import multiprocessing, sys
import dunnock.backends.native.backend

method, folder = sys.argv[1:]
dunnock.backends.native.backend.usable_cpus = lambda: 3  # so that there are workers to lose
model = dunnock.load(folder, "bytes", threads=2)
small = dunnock.load(folder, "bytes", threads=3, bits=8)
PROMPT = "abc" * 30
WAYS = [
    {},
    {"draft": small, "draft_tokens": 3},
    {"draft": folder, "draft_tokens": 3},
    {"draft": "lookup"},
    {"regex": "[a-z]+"},
    {"drugs": {"A": 0.3}},
    {"samples": 3, "rank": "regex"},
    {"samples": 3, "rank": "mbr"},
    {"samples": 3, "rank": "mbr", "utility": "chrf-aggregate"},
]

def answer(way):
    return model.generate(PROMPT, max_tokens=20, seed=1, **WAYS[way])

def refused():
    model.generate("a", temperature=-1)

def finish():
    return begun.result()

if __name__ == "__main__":
    expected = [answer(way).tokens for way in range(len(WAYS))]
    begun = model.submit(PROMPT, max_tokens=20, seed=1, **WAYS[1])
    next(iter(begun))
    with multiprocessing.get_context(method).Pool(1) as pool:
        found = pool.map_async(answer, range(len(WAYS))).get(60)
        assert [each.tokens for each in found] == expected
        assert found[1].timing.accepted > 0 and found[2].timing.accepted > 0
        if method == "fork":
            assert pool.apply_async(finish).get(60).tokens == expected[0]
        try:
            pool.apply_async(refused).get(60)
        except dunnock.DunnockError as error:
            print(error)
    assert begun.result().tokens == expected[0]
    assert [answer(way).tokens for way in range(len(WAYS))] == expected
"""


@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_a_child_gives_the_same_texts_and_errors_and_the_parent_goes_on(
    tiny_folder, tmp_path, method
):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, tmp_path / "program.py", method, tiny_folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
    assert done.returncode == 0, done.stderr
    assert "temperature must be" in done.stdout


FORK_IN_A_STEP = """
import os, signal, sys, threading
import dunnock

model = dunnock.load(sys.argv[1], "bytes")
expected = model.generate("a", max_tokens=5, seed=0).tokens
in_a_step, forked = threading.Event(), threading.Event()

def wait(ids, logits):
    in_a_step.set()
    forked.wait()
    return logits

request = model.submit("a", max_tokens=5, seed=0, processors=[wait])
threading.Thread(target=request.result).start()
in_a_step.wait()
if os.fork():
    forked.set()
    assert request.result().tokens == expected
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
try:
    model.generate("a")
except dunnock.DunnockError as error:
    print(error)
assert dunnock.load(sys.argv[1], "bytes").generate("a", max_tokens=5, seed=0).tokens == expected
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_another_threads_step_is_told_to_load_again(tiny_folder):
    command = [sys.executable, "-c", FORK_IN_A_STEP, tiny_folder]
    assert "Load the model again" in subprocess.check_output(command, text=True, timeout=120)


def test_a_model_is_not_sent_to_another_process(tiny):
    with pytest.raises(dunnock.DunnockError, match="in each process"):
        pickle.dumps(tiny)
