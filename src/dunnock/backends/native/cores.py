"""How many threads this process can really run."""

import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
_MOST_DEFAULT_THREADS = 16  # memory is saturated well before this


def usable_cpus() -> int:
    """The logical CPUs that the affinity mask and any container quota allow."""
    return min([len(_allowed_cpus()), *_quotas()])


def default_threads() -> int:
    """One thread per physical core: two on one core share its arithmetic and only add waiting."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(_ROOT / topology.format(cpu)) or cpu for cpu in _allowed_cpus()}
    return min(len(cores), usable_cpus(), _MOST_DEFAULT_THREADS)


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _quotas() -> Iterator[int]:
    """The whole CPUs allowed by each control group that this process is in, or is under."""
    mount = _ROOT / "sys/fs/cgroup"
    # A container usually sees its own group at the root, whatever path it is told.
    groups = {Path()}
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            groups |= {group, *group.parents}
    for group in groups:
        version_1 = mount / "cpu" / group
        limits = _read(mount / group / "cpu.max").split() or [
            _read(version_1 / "cpu.cfs_quota_us"),
            _read(version_1 / "cpu.cfs_period_us"),
        ]
        if all(limit.isdigit() for limit in limits):  # no limit is "max" or -1
            quota, period = map(int, limits)
            yield max(1, quota // period)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
