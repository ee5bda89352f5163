"""How many threads this process can really run."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
_MOST_DEFAULT_THREADS = 16  # memory is saturated well before this


def usable_cpus() -> int:
    """The logical CPUs that the affinity mask and any container quota allow."""
    return min([len(_allowed_cpus()), *_quotas()])


def default_threads() -> int:
    """One thread per physical core: two on one core share its arithmetic and only add waiting."""
    cpus = usable_cpus()
    return min(_physical_cores() or cpus, cpus, _MOST_DEFAULT_THREADS)


def _physical_cores() -> int:
    """0 if the system will not say."""
    if sys.platform == "darwin":
        # A step would wait for the efficiency cores. macOS 11 knows only the second name.
        return _sysctl(b"hw.perflevel0.physicalcpu") or _sysctl(b"hw.physicalcpu")
    if sys.platform == "win32":
        # Records of SYSTEM_LOGICAL_PROCESSOR_INFORMATION, in which relationship 0 is a core.
        records = ctypes.create_string_buffer(1 << 16)
        size = ctypes.c_uint32(len(records))
        if not ctypes.windll.kernel32.GetLogicalProcessorInformation(records, ctypes.byref(size)):
            return 0
        return list(struct.iter_unpack("8xi20x", records.raw[: size.value])).count((0,))
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(_ROOT / topology.format(cpu)) or cpu for cpu in _allowed_cpus()})


def _sysctl(name: bytes) -> int:
    number = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(number))
    nothing = None, ctypes.c_size_t(0)  # to write
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(number), ctypes.byref(size), *nothing)
    return number.value


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return set(os.sched_getaffinity(0))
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
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""
