"""Jobs on a real Ray cluster, which these tests start on loopback."""

import contextlib
import ipaddress
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import psutil
import pytest

from support import models, own_model
from support.batching import batch, prompts_file, wait_until

pytestmark = pytest.mark.xdist_group("ray")  # so that only one process starts the shared cluster

# No test starts a cluster but through `connected`. Those that join one need this too.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# On a loaded machine, Ray would take a slow process for a dead one, or kill one to free memory.
PATIENT = {
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_gcs_server_request_timeout_seconds": "600",
    "RAY_health_check_failure_threshold": "1000",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_start_wait_time_s": "600",
    "RAY_worker_register_timeout_seconds": "600",
}
CLUSTER = """
import sys
from dunnock.tools.batch.cluster import connected

with connected("local", 1) as address:
    print(address, flush=True)
    sys.stdin.read()
"""
# The command, after a line of Python that may shrink its limits.
COMMAND = """
import os, sys
from dunnock.cli.main import main
from dunnock.tools.batch import spreading

exec(sys.argv[1])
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


def family_of(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]


def assert_kept_to_this_machine(family):
    hosts, commands = set(), ""
    for each in family:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # if it is ending
            commands += (command := " ".join(each.cmdline()))
            hosts |= {x.ip for c in each.net_connections() for x in (c.laddr, c.raddr) if x}
            if "gcs_server" in command:
                assert each.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    addresses = [ipaddress.ip_address(host.removeprefix("::ffff:")) for host in hosts]
    assert {address.is_loopback for address in addresses} == {True}, hosts
    assert "gcs_server" in commands
    assert "dashboard.py" not in commands  # which would ask the clouds where it is


@pytest.fixture(scope="module")
def surroundings(tmp_path_factory):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        others = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        yield others | {
            **PATIENT,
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
            assert_kept_to_this_machine(family_of(head))
            yield types.SimpleNamespace(address=address, environment=environment)
        finally:
            processes = family_of(head)
            head.stdin.close()
            assert not end(processes)


@pytest.fixture
def start():
    processes = []

    def start_command(words, environment, setup=""):
        command = [sys.executable, "-c", COMMAND, *map(str, [setup, *words])]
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


def test_ray_is_set_up_before_the_users_code_can_import_it(here, model, surroundings, start):
    """That code ends the command, so this starts no cluster, whatever it finds."""
    (here / "early.py").write_text(
        "import os, ray._private.auto_init_hook as hook, ray._private.ray_constants as constants\n"
        "os._exit(40 + constants.ENABLE_RAY_CLUSTER + 2 * hook.enable_auto_connect)"
    )
    prompts_file(here / "in.txt", 1)
    words = *model, "in.txt", "-o", "out.csv", "--processors", "early.py:f", "--ray"
    assert finished(start(words, surroundings))[0] == 40


def test_a_ray_that_cannot_be_kept_to_this_machine_is_not_started(here, model, surroundings, start):
    prompts_file(here / "in.txt", 1)
    changed = (
        "import ray, ray._private.node as node; del node.Node.start_api_server; "
        "ray.init = lambda *_, **__: os._exit(40)"
    )
    words = *model, "in.txt", "-o", "out.csv", "--ray"
    status, errors = finished(start(words, surroundings | ON_LOOPBACK, changed))
    assert (status, "cannot keep Ray" in errors) == (2, True), errors


# Before the shared cluster starts, so that the two do not run side by side.
def test_a_job_moves_to_a_cluster_of_its_own_and_outlives_a_worker(
    here, model, surroundings, start
):
    prompts_file(here / "in.txt", 300, held_at=150)
    words = *model, "in.txt", "-n", 3, "--seed", 2, "--processors", "own.py:held", "--logprobs", 0
    assert batch(*words, "-o", "here.csv") == 0
    (here / "hold").touch()
    local = start([*words, "-o", "ray.csv"], surroundings)
    os.kill(held_worker(here, local), signal.SIGKILL)
    local.wait()
    assert 0 < (here / "ray.csv.job/answers.jsonl").read_bytes().count(b"\n") <= 150

    before = {*Path(surroundings["RAY_TMPDIR"]).iterdir()}
    process = start([*words, "-o", "ray.csv", "--ray", "--workers", 2], surroundings)
    worker, family = held_worker(here, process), family_of(process)
    try:
        assert worker != process.pid
        assert_kept_to_this_machine(family)
        os.kill(worker, signal.SIGKILL)
        (here / "hold").unlink()
        status, errors = finished(process)
    finally:
        assert not end(family)
    assert (status, "Ray: 2 workers" in errors, "resuming" in errors) == (0, True, True), errors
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
    two_datasets = "spreading._BLOCKS_PER_WORKER = 2"
    status, errors = finished(start([*words, *flags], cluster.environment, two_datasets))
    assert (status, errors.count("the window now slides")) == (1, 1), errors
    assert (here / "ray.parquet").read_bytes() == (here / "here.parquet").read_bytes()


def test_a_job_whose_row_kills_every_worker_ends_and_goes_on_here(
    here, model, cluster, start, capsys
):
    prompts_file(here / "in.txt", 3, held_at=2)
    words = *model, "in.txt", "-n", 3, "--seed", 1, "--processors", "own.py:fatal", "-o"
    (here / "hold").touch()
    on_ray = *words, "out.csv", "--ray", cluster.address
    status, errors = finished(start(on_ray, cluster.environment, "spreading._MOST_TRIES = 1"))
    assert (status, "workers in turn died" in errors) == (2, True), errors
    (here / "hold").unlink()
    assert batch(*words, "out.csv") == batch(*words, "here.csv") == 0
    assert (here / "out.csv").read_bytes() == (here / "here.csv").read_bytes()


def test_a_worker_with_other_weights_answers_nothing(here, tiny_copy, cluster, start):
    prompts_file(here / "in.txt", 1)
    other = shutil.copytree(tiny_copy, here / "other")
    models.edit_tensors(other, lambda tensors: tensors["model.norm.weight"].fill(1))
    words = tiny_copy, "--tokenizer", "bytes", "in.txt", "-o", "out.csv", "--ray", cluster.address
    # The weights are swapped once the command has recorded them, and before any worker starts.
    swap = f"os.replace('other/model.safetensors', {str(tiny_copy / 'model.safetensors')!r})"
    setup = f"own = spreading._configure; spreading._configure = lambda x: {swap} or own(x)"
    process = start(words, cluster.environment, setup)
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
