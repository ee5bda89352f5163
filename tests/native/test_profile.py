"""What a profile counts, against figures worked out by hand."""

import json

import numpy as np
import pytest

from dunnock import _native, plan
from dunnock.backends.native import NativeBackend
from dunnock.plan import ops
from support.commands import dunnock_command
from support.plans import fed, run, scan

ROWS = 40
X = fed(np.random.default_rng(0).normal(size=(ROWS, 64)))


def floats(rows):
    return plan.Floats((np.random.default_rng(rows).normal(size=(rows, 64)).astype("f") / 8,))


def usage(value, **options):
    """Bytes and multiply-adds by label. A profile must not change the result."""
    backend = NativeBackend(2)
    expected = run(value, ROWS, backend, **options)
    backend.runner.start_profile()
    np.testing.assert_array_equal(run(value, ROWS, backend, **options), expected)
    steps, tallies = backend.runner.stop_profile()
    assert steps == 1
    return {label: (read, products) for label, _, read, products in tallies if read}


def test_products_of_one_shape_share_a_row():
    value = plan.head(plan.linear(plan.linear(X, floats(64)), floats(64)), floats(96))
    assert usage(value) == {
        "linear float32 64x64": (2 * 64 * 64 * 4, 2 * ROWS * 64 * 64),
        "head float32 96x64": (96 * 64 * 4, ROWS * 96 * 64),
    }


def test_a_scan_reads_its_weights_at_every_position():
    value = scan(lambda state, x: (plan.linear(state + x, floats(64)) / 2,) * 2, 64, X)
    assert usage(value) == {"linear float32 64x64": (ROWS * 64 * 64 * 4, ROWS * 64 * 64)}


def test_only_chosen_experts_count():
    choices = plan.apply("to_int", fed([[1, 4], [4, 2]] * (ROWS // 2)))
    value = plan.Value(ops.Experts(tuple(floats(32) for _ in range(6))), (X, choices), (2, 32))
    assert usage(value) == {"experts float32 32x64": (3 * 32 * 64 * 4, ROWS * 2 * 32 * 64)}


@pytest.mark.parametrize(("window", "half_cache"), [(None, False), (7, True)])
def test_attention_reads_each_key_once(window, half_cache):
    keys = X[:32].reshape(2, 16)
    value = plan.Value(ops.Attention(0, 1.0, window), (X.reshape(4, 16), keys, keys), (4, 16))
    seen = sum(min(row + 1, window or ROWS) for row in range(ROWS))
    read = ROWS * 2 * 32 * (2 if half_cache else 4)
    assert usage(value, half_cache=half_cache) == {"attention": (read, seen * 2 * 64)}


def test_every_format_has_a_peak():
    runner = NativeBackend(2).runner
    assert all(0 < runner.product_peak(each) < np.inf for each in _native.Format)
    with pytest.raises(ValueError, match="no profile"):
        runner.stop_profile()


def test_the_command(tiny_folder):
    arguments = ["bench", tiny_folder, "--tokenizer", "bytes", "--repeats", 1, "-n", 9, "--profile"]
    machine, prefill, decode, batch = map(
        json.loads, dunnock_command(*arguments, "--json")[1].splitlines()
    )
    assert machine["bytes_per_second"] > 0
    assert list(machine["multiply_adds_per_second"]) == ["float32", "int8"]
    assert (decode["steps"], batch["steps"]) == (9, 9)
    for profile in (prefill, decode, batch):
        assert min(op["seconds"] for op in profile["ops"]) > 0
        assert {"attention", "remember", "norm", "Python and sampling"} < {
            op["op"] for op in profile["ops"]
        }
    work = [sum(op["multiply_adds"] for op in each["ops"]) for each in (decode, batch)]
    assert work[1] == 16 * work[0]

    text = dunnock_command(*arguments, "--bits", 8)[1]
    assert all(part in text for part in ("Memory:", "decode of 9 tokens, 9 steps", "linear int8"))
    status, _, errors = dunnock_command(*arguments, "--backend", "numpy")
    assert status
    assert "Drop --profile" in errors
