"""Divides a host's devices and cores among its ranks, and measures a worker's memory."""

import ctypes
import json
import os
import platform
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from autoparallel.runtime.collectives.group import ProcessGroup


@dataclass(frozen=True)
class CpuAllocation:
    local_rank: int  # the rank's index among the ranks of its host
    threads: int
    cores: list[int]  # exclusive cores; empty if the ranks' threads exceed the cores or a CPU quota


@dataclass(frozen=True)
class HostInfo:
    """The host of a rank, and the CPU resources available to it there."""

    host: str
    cores: list[int]  # its affinity
    quotas: Mapping[str, float] = field(default_factory=dict)  # from `read_cpu_quotas`


def divide_cpus(hosts: list[HostInfo], rank: int, threads: int | None) -> CpuAllocation:
    """Return the allocation of `rank`. Ranks with the same affinity, or under the same quota, divide it evenly."""
    local = hosts[rank]
    neighbors = {other: info for other, info in enumerate(hosts) if info.host == local.host}
    competitors = [other for other, info in neighbors.items() if info.cores == local.cores]
    limits = [len(local.cores) / len(competitors)]
    for cgroup, quota in local.quotas.items():
        limits.append(quota / sum(cgroup in info.quotas for info in neighbors.values()))
    threads = threads or max(1, int(min(limits)))
    is_exclusive = threads <= min(limits)
    cores = np.array_split(local.cores, len(competitors))[competitors.index(rank)].tolist() if is_exclusive else []
    return CpuAllocation(list(neighbors).index(rank), threads, cores)


def allocate_cpus(world: ProcessGroup, threads: int | None, pin: bool) -> CpuAllocation:
    """Agree on this rank's allocation. With `pin`, bind this thread and its future child threads to its cores."""
    local = HostInfo(socket.gethostname(), get_usable_cores(), read_cpu_quotas())
    hosts = world.all_gather(np.array([json.dumps(asdict(local))], object)).wait()
    allocation = divide_cpus([HostInfo(**json.loads(info)) for info in hosts], world.rank, threads)
    if sys.platform == "linux" and pin and allocation.cores:
        with suppress(OSError):  # a sandbox may forbid pinning, which is only an optimization
            os.sched_setaffinity(0, allocation.cores)
            # Otherwise a woken worker preempts the client before the client has woken the other workers.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return allocation


def get_usable_cores() -> list[int]:
    """Return the CPUs in this process's affinity, with the hardware threads of each physical core adjacent."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))

    def read_topology(cpu: int) -> list[int]:
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        with suppress(OSError):
            return [*(int((topology / name).read_text()) for name in ("physical_package_id", "core_id")), cpu]
        return [cpu]

    return sorted(os.sched_getaffinity(0), key=read_topology)


def read_cpu_quotas(process: Path = Path("/proc/self")) -> dict[str, float]:
    """Return the quota, in cores, of each cgroup that limits `process`, which is a directory in /proc.

    Cgroups are keyed by inode, because every container sees its own cgroup at the same path.
    """
    quotas = {}
    with suppress(OSError):
        for cgroup in _walk_cpu_cgroups(process):
            if quota := _read_quota(cgroup):
                quotas[str(cgroup.stat().st_ino)] = quota
    return quotas


def _walk_cpu_cgroups(process: Path) -> Iterator[Path]:
    """Yield the mounted directories of the v1 or v2 cgroup of `process` and of its ancestors."""
    memberships = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        memberships.update(dict.fromkeys(controllers.split(","), Path(path)))
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2":
            cgroup = memberships.get("")  # version 2 names no controller
        elif kind == "cgroup" and "cpu" in options.split(","):
            cgroup = memberships.get("cpu")
        else:
            continue
        if cgroup is not None and cgroup.is_relative_to(root):
            relative_path = cgroup.relative_to(root)
            yield from (mount / level for level in (relative_path, *relative_path.parents))


def _read_quota(cgroup: Path) -> float | None:
    """Return the quota of `cgroup` in cores, or None if it is unlimited: "max" in version 2, and -1 in version 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            return int(quota) / int(period) if quota.isdecimal() else None
    return None


def trim_heap() -> None:
    """Return free heap pages to the system. Prepacking frees the original copies of the weights."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def measure_memory() -> int:
    """Return this process's proportional set size in bytes on Linux, and its peak resident size elsewhere."""
    if sys.platform != "linux":
        import resource  # Windows lacks it, and `run_in_process` imports this module

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/smaps_rollup").read_text().partition("Pss:")[2].split()[0])
