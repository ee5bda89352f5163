"""The number of threads, and the pool's behaviour when idle, oversubscribed and forked."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import dunnock
from dunnock import _native, plan
from dunnock.backends.native import NativeBackend, cores
from support.needs import ON_ARM
from support.plans import fed, run

V1 = "sys/fs/cgroup/cpu/cpu.cfs_{}_us"
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
NESTED = {"proc/self/cgroup": "0::/pods/job\n", "sys/fs/cgroup/pods/job/cpu.max": "max 100000"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such files")
@pytest.mark.parametrize(
    ("cpus", "files", "threads"),
    [
        (64, {"sys/fs/cgroup/cpu.max": "200000 100000\n"}, 2),
        (64, {"sys/fs/cgroup/cpu.max": "250000 100000\n"}, 2),
        (64, {"sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        (6, {"sys/fs/cgroup/cpu.max": "max 100000\n"}, 6),
        (64, NESTED | {"sys/fs/cgroup/pods/cpu.max": "300000 100000"}, 3),
        (64, {V1.format("quota"): "200000\n", V1.format("period"): "100000\n"}, 2),
        (4, {V1.format("quota"): "-1\n", V1.format("period"): "100000\n"}, 4),
        (8, {SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
        (2, {}, 2),
        (64, {}, 16),
    ],
)
def test_default_threads(tmp_path, monkeypatch, cpus, files, threads):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(cores, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    assert NativeBackend().threads == threads


def test_the_system_says_how_many_cores_it_has():
    import psutil  # which the emulated Arm run does without

    assert 1 <= cores._physical_cores() <= psutil.cpu_count(logical=False)


def test_more_threads_than_can_run_are_cut_back_aloud(monkeypatch, caplog):
    monkeypatch.setattr("dunnock.backends.native.backend.usable_cpus", lambda: 2)
    assert (NativeBackend(1).threads, NativeBackend(2).threads, caplog.text) == (1, 2, "")
    assert NativeBackend(8).threads == 2
    assert "8 threads were asked for" in caplog.text


def large_product():
    random = np.random.default_rng(0)
    matrix = plan.Floats((random.normal(size=(1000, 500)).astype(np.float32),))
    return plan.linear(fed(random.normal(size=(7, 500))), matrix)


@pytest.mark.parametrize("threads", [2, 3, 8, 64])
def test_many_short_jobs_lose_no_task(threads):
    product, backend = large_product(), NativeBackend(threads)
    expected = run(product, 7, NativeBackend(1))
    whole = plan.Plan({"out": product})
    program, cache = backend.compile(whole), backend.new_cache(whole.layout, 1)
    for step in range(1500):
        outputs = backend.run(program, cache, [([step % 7], 0, [0], 1, 0, 0)])
        assert np.array_equal(outputs["out"], expected[step % 7, None])
        if step % 300 == 0:
            time.sleep(0.01)  # the workers fall asleep


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread states from /proc")
def test_idle_workers_sleep_and_end_with_their_back_end():
    def states():
        tasks = set(os.listdir("/proc/self/task")) - before
        return [
            open(f"/proc/self/task/{each}/stat").read().rpartition(")")[2].split()[0]
            for each in tasks
        ]

    def eventually(expected):
        for _ in range(500):
            time.sleep(0.01)
            if states() == expected:
                return True
        return False

    before = set(os.listdir("/proc/self/task"))
    backend = NativeBackend(2)
    run(large_product(), 7, backend)
    assert eventually(["S"])
    del backend
    assert eventually([])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_and_drop_the_model(tiny_folder):
    script = f"""if True:
        import os, sys, dunnock
        model = dunnock.load({str(tiny_folder)!r}, "bytes", threads=2)
        before = model.logits(range(100))
        if os.fork() == 0:
            same = (model.logits(range(100)) == before).all()
            del model
            sys.exit(0 if same else 1)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert subprocess.run([sys.executable, "-c", script], timeout=60, check=False).returncode == 0


@pytest.mark.skipif(sys.platform != "linux" or ON_ARM, reason="reads x86 flags from /proc")
def test_the_instruction_sets_are_those_that_linux_sees():
    flags = set(re.search("^flags.*", Path("/proc/cpuinfo").read_text(), re.M)[0].split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}
    needs = {"avx512": avx512, "avx2": avx2, "generic": set()}
    found = [name for name in _native.instruction_sets() if "emulated" not in name]
    assert found == [name for name, needed in needs.items() if needed <= flags]


def test_an_unusable_instruction_set_is_refused(tiny_folder, monkeypatch):
    monkeypatch.setenv("DUNNOCK_ISA", "avx9000")
    with pytest.raises(dunnock.DunnockError, match=r"avx9000.*generic"):
        dunnock.load(tiny_folder, "bytes")
