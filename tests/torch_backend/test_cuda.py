"""The code for CUDA, against a stand-in. Only the tests marked `gpu` meet the real thing."""

import gc

import numpy as np
import pytest
import torch

import dunnock
from dunnock.backends.torch import devices, rowwise
from dunnock.backends.torch.graphs import Graphs
from dunnock.backends.torch.precision import full_precision
from support.fake_cuda import FakeCuda, Kernels
from support.models import mean_kl, random_ids


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture
def graphs(cuda):
    return Graphs(torch.device("cuda", 0))


def test_the_work_is_done_within_the_capture_with_no_collection(cuda, graphs):
    seen = []
    graphs.capture(lambda: seen.append((cuda.capturing == cuda.current, gc.isenabled())))
    assert (seen, cuda.capturing, gc.isenabled()) == ([(True, False)], None, True)


def test_graphs_share_a_pool_until_the_last_one_dies(cuda, graphs):
    first, second = graphs.capture(list), graphs.capture(list)
    stream, pool = cuda.stream_and_pool_of(first)
    del first
    third = graphs.capture(list)
    assert cuda.stream_and_pool_of(second) == cuda.stream_and_pool_of(third) == (stream, pool)
    del second, third
    assert not cuda.alive
    assert cuda.stream_and_pool_of(graphs.capture(list))[1] != pool


def test_a_failed_capture_is_ended_and_its_stream_and_pool_are_left(cuda, graphs):
    earlier = graphs.capture(list)
    with pytest.raises(ZeroDivisionError):
        graphs.capture(lambda: 1 / 0)
    assert (cuda.capturing, cuda.current, gc.isenabled()) == (None, cuda.default, True)
    later = graphs.capture(list)
    assert not {*cuda.stream_and_pool_of(earlier)} & {*cuda.stream_and_pool_of(later)}


@pytest.fixture
def load(cuda, monkeypatch, tiny_folder):
    def open_device(name, dtype, threads):
        return devices.Cuda(torch.device("cpu"), getattr(torch, dtype))

    monkeypatch.setattr("dunnock.backends.torch.open_device", open_device)
    with Kernels(cuda):
        yield lambda **settings: dunnock.load(tiny_folder, "bytes", device="cuda", **settings)
    devices._stream.cache_clear()
    devices._graphs.cache_clear()


def test_each_decoding_step_is_one_replay_and_only_wanted_rows_leave(cuda, load, tiny, caplog):
    prompts, options = [random_ids(n, seed=n) for n in (5, 40, 125)], {"seed": 0, "max_tokens": 8}
    found, expected = (each.batch(prompts, **options) for each in (load(), tiny))
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    assert (len(cuda.launches), cuda.downloaded_rows, caplog.messages) == (7, 3 * 8, [])
    # Up to 128 keys, and up to 256. A capture cannot use memory that PyTorch has not released.
    assert cuda.events == ["release", "capture"] * 2
    assert cuda.default not in {stream for stream, _, _ in cuda.launches}


def test_products_in_bfloat16_give_float32(load, tiny):
    model, ids = load(dtype="bfloat16"), random_ids(60)
    logits = model.logits(ids)
    assert 1e-8 < mean_kl(tiny.logits(ids), logits) < 2e-3
    assert np.mean(logits.view(np.uint32) & 0xFFFF != 0) > 0.99
    text = model.generate(ids, seed=0, max_tokens=4)
    assert text.score == pytest.approx(tiny.score(text.tokens, ids).total, abs=0.2)


def test_a_step_that_reads_a_value_runs_eagerly(cuda, load, tiny, monkeypatch, caplog):
    silu = rowwise.FUNCTIONS["silu"]
    monkeypatch.setitem(rowwise.FUNCTIONS, "silu", lambda x: silu(x) + 0 * x.sum().item())
    found, expected = (each.generate("a", seed=1, max_tokens=5) for each in (load(), tiny))
    assert (found.tokens, cuda.launches) == (expected.tokens, [])
    assert "stream is capturing). It runs eagerly" in caplog.text


def test_a_trainers_tf32_is_off_meanwhile_and_back_afterwards():
    switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    before = switches[0].fp32_precision
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with full_precision("cuda"):
            with full_precision("cuda"):
                pass
            assert [each.fp32_precision for each in switches] == ["ieee"] * 3
            assert not torch.backends.cuda.cudnn_sdp_enabled()
        assert torch.backends.cuda.matmul.allow_tf32
        assert torch.backends.cudnn.allow_tf32
        assert torch.backends.cuda.cudnn_sdp_enabled()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        switches[0].fp32_precision = before
