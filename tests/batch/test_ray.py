"""Jobs on a real Ray cluster, which these tests start on loopback."""

import contextlib
import ipaddress
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import psutil
import pytest

from dunnock.tools.batch import spreading
from support import models, own_model
from support.batching import batch, prompts_file, wait_until

ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # for those who join a cluster too
CLUSTER = """
import sys
from dunnock.tools.batch.cluster import connected

with connected("local", 3) as address:
    print(address, flush=True)
    sys.stdin.read()
"""
# The command, but with a chosen size of dataset, so that a small job can take several.
COMMAND = """
import sys
from dunnock.cli.main import main
from dunnock.tools.batch import spreading

spreading._BLOCKS_PER_WORKER = int(sys.argv[1])
sys.exit(main(["batch", *sys.argv[2:]]))
"""


def end(processes):
    """Those that had to be killed."""

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    for _ in range(300):
        if not (alive := list(filter(is_alive, processes))):
            break
        psutil.wait_procs(alive, timeout=0.2)
    for process in alive:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return alive


@pytest.fixture(scope="module")
def surroundings(tmp_path_factory):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        others = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        yield others | {
            "RAY_TMPDIR": short,
            "DUNNOCK_CACHE_DIR": str(tmp_path_factory.mktemp("cache")),
        }


@pytest.fixture(scope="module")
def cluster(surroundings, tmp_path_factory):
    """Its nodes have another working folder, and would choose another instruction set."""
    environment = surroundings | {
        **ON_LOOPBACK,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER],
        env=environment | {"DUNNOCK_ISA": "generic"},
        cwd=tmp_path_factory.mktemp("head"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as head:
        try:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield types.SimpleNamespace(address=address, environment=environment)
        finally:
            processes = [psutil.Process(head.pid), *psutil.Process(head.pid).children(True)]
            head.stdin.close()
            assert not end(processes)


@pytest.fixture
def start():
    processes = []

    def start_command(words, environment, blocks=spreading._BLOCKS_PER_WORKER):
        command = [sys.executable, "-c", COMMAND, *map(str, [blocks, *words])]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, env=environment, **pipes))
        return processes[-1]

    yield start_command
    for process in processes:
        process.kill()
        process.wait()


def finished(process):
    output, errors = process.communicate(timeout=600)
    assert (output, "Traceback" in errors) == ("", False), errors
    return process.returncode, errors


def held_worker(here, process):
    wait_until((here / "held").exists, process)
    pid = int((here / "held").read_text())
    (here / "held").unlink()
    return pid


# First, so that the shared cluster is not running beside it.
def test_a_cluster_of_its_own_keeps_to_loopback_and_ends(here, model, surroundings, start):
    prompts_file(here / "in.txt", 40, held_at=20)
    words = *model, "in.txt", "-n", 3, "--seed", 2, "--processors", "own.py:held"
    assert batch(*words, "-o", "here.csv") == 0
    (here / "hold").touch()
    before = {*Path(surroundings["RAY_TMPDIR"]).iterdir()}
    process = start([*words, "-o", "ray.csv", "--ray", "--workers", 2], surroundings)
    held_worker(here, process)
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
    try:
        hosts, commands = set(), ""
        for each in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                commands += " ".join(each.cmdline())
                hosts |= {x.ip for c in each.net_connections() for x in (c.laddr, c.raddr) if x}
        addresses = [ipaddress.ip_address(host.removeprefix("::ffff:")) for host in hosts]
        assert {address.is_loopback for address in addresses} == {True}, hosts
        assert "gcs_server" in commands
        assert "dashboard.py" not in commands  # which would ask the clouds where it is
        (here / "hold").unlink()
        status, errors = finished(process)
    finally:
        assert not end(family)
    assert status == 0, errors
    assert (here / "ray.csv").read_bytes() == (here / "here.csv").read_bytes()
    assert {*Path(surroundings["RAY_TMPDIR"]).iterdir()} == before


def test_a_model_of_own_code_gives_the_same_bytes(here, cluster, start, monkeypatch):
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", cluster.environment["DUNNOCK_CACHE_DIR"])
    own_model.save_project(here / "net")
    rows = [f"{n},row {n}" if n % 9 else f"{n},{'x' * n},extra" * (n % 2) for n in range(70)]
    (here / "in.csv").write_text("\n".join(["id,text", *rows, "70," + "x" * 80]))
    words = "net", "--code", "net/model.py", "--tokenizer", "bytes", "in.csv", "-p", "{id}: {text}"
    words += "-n", 70, "--seed", 5, "--logprobs", 1
    assert batch(*words, "-o", "here.parquet") == 1
    flags = "-o", "ray.parquet", "--ray", cluster.address, "--workers", 1
    status, errors = finished(start([*words, *flags], cluster.environment, blocks=2))
    assert (status, errors.count("the window now slides")) == (1, 1), errors
    assert (here / "ray.parquet").read_bytes() == (here / "here.parquet").read_bytes()


def test_a_job_moves_to_ray_and_back_and_outlives_a_worker(here, model, cluster, start):
    prompts = prompts_file(here / "in.txt", 1000)
    prompts[200], prompts[450], prompts[900] = "!a", "!b", "!c"
    (here / "in.txt").write_text("\n".join(prompts))
    words = *model, "in.txt", "-n", 3, "--seed", 2, "--processors", "own.py:held", "--logprobs", 0
    assert batch(*words, "-o", "here.jsonl") == 0
    words, journal = (*words, "-o", "out.jsonl"), here / "out.jsonl.job/answers.jsonl"

    def answered():
        return journal.read_bytes().count(b"\n")

    (here / "hold").write_text("a")
    local = start(words, cluster.environment)
    os.kill(held_worker(here, local), signal.SIGKILL)
    local.wait()
    assert 0 < answered() <= 200

    (here / "hold").write_text("b")
    on_ray = start([*words, "--ray", cluster.address], cluster.environment)
    worker = held_worker(here, on_ray)
    assert worker != on_ray.pid
    os.kill(worker, signal.SIGKILL)
    (here / "hold").write_text("c")
    wait_until(lambda: answered() > 600, on_ray)
    on_ray.kill()
    assert "Ray: 3 workers" in on_ray.communicate()[1]
    assert 600 < answered() <= 900

    (here / "hold").unlink()
    assert batch(*words) == 0
    assert (here / "out.jsonl").read_bytes() == (here / "here.jsonl").read_bytes()


def test_a_row_that_kills_every_worker_ends_the_job(here, model, cluster, start):
    (here / "in.txt").write_text("!\n")
    words = *model, "in.txt", "-o", "out.csv", "--processors", "own.py:fatal"
    status, errors = finished(start([*words, "--ray", cluster.address], cluster.environment))
    assert (status, "workers in turn died" in errors) == (2, True), errors


def test_a_worker_with_other_weights_answers_nothing(here, tiny_copy, cluster, start):
    prompts_file(here / "in.txt", 2, held_at=0)
    words = tiny_copy, "--tokenizer", "bytes", "in.txt", "-o", "out.csv", "-n", 2
    (here / "hold").touch()
    process = start(
        [*words, "--processors", "own.py:held", "--ray", cluster.address, "--workers", 1],
        cluster.environment,
    )
    worker = held_worker(here, process)
    models.edit_tensors(tiny_copy, lambda tensors: tensors["model.norm.weight"].fill(1))
    os.kill(worker, signal.SIGKILL)
    status, errors = finished(process)
    assert (status, "differs from this machine in its weights" in errors) == (2, True), errors
    assert (here / "out.csv.job/answers.jsonl").read_bytes() == b""


def test_an_address_where_nothing_listens_is_refused(here, model, surroundings, start):
    prompts_file(here / "in.txt", 1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        words = *model, "in.txt", "-o", "out.csv", "--ray", f"127.0.0.1:{deaf.getsockname()[1]}"
        status, errors = finished(start(words, surroundings | ON_LOOPBACK))
    assert (status, "Cannot join Ray" in errors, "refused" in errors) == (2, True, True), errors
    assert batch(*model, "in.txt", "-o", "out.csv", "-n", 1) == 0  # a job with no answer gives way
