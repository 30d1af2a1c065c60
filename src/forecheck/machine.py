"""How much of the machine this process may use, inside a container too."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def default_threads(root: Path = _ROOT) -> int:
    """One for each core that the affinity mask allows, within the CPU quota.

    A core's second hardware thread adds no memory bandwidth. A quota is rounded down, because
    a thread beyond it gets the whole process paused in the middle of a pass.
    """
    cores = _allowed_cores(root)
    return max(1, int(min([cores, *_cpu_quotas(root)])))


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be allocated without swapping or passing a container's limit."""
    return max(0, min([psutil.virtual_memory().available, *_memory_headrooms(root)]))


def mappable_memory() -> float:
    """Bytes that `ulimit -v` and `ulimit -d` leave. They count what is reserved, whether it is used or not."""
    used = psutil.Process().memory_info()
    uses = {resource.RLIMIT_AS: used.vms, resource.RLIMIT_DATA: getattr(used, "data", 0)}
    limits = {kind: resource.getrlimit(kind)[0] for kind in uses}
    left = (max(0, limit - uses[kind]) for kind, limit in limits.items() if limit != resource.RLIM_INFINITY)
    return min(left, default=math.inf)


def _allowed_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cpus = root / "sys/devices/system/cpu"
    siblings = {cpu: _read(cpus / f"cpu{cpu}/topology/thread_siblings_list") for cpu in os.sched_getaffinity(0)}
    return len({core or cpu for cpu, core in siblings.items()})


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _control_groups(root, "cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        match _read(group / "cpu.max").split() or version_1:
            case [quota, period] if quota.isdigit() and period.isdigit() and int(period):
                yield int(quota) / int(period)


def _memory_headrooms(root: Path) -> Iterator[int]:
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # Cached files are left out: the kernel drops them to make room.
            usage = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
            yield int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, any of which may set a limit. Version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in [group, *group.parents])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
