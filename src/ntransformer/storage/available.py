"""How much RAM and how many cores this process may really use, in a container too."""

import os
from collections.abc import Iterator
from pathlib import Path

UNLIMITED = 1 << 62
CORES_IN_CLUSTER = 4
"""Intel's efficiency cores share a cache and a way to memory with so many."""

_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def installed_ram(root: Path = Path("/")) -> int:
    return _meminfo(root, "MemTotal")


def total_ram(root: Path = Path("/")) -> int:
    return min([installed_ram(root), *(limit for limit, _ in _cgroup_memory(root))])


def free_ram(root: Path = Path("/")) -> int:
    """Page cache counts as free, since the kernel gives it up on demand."""
    headrooms = (limit - used for limit, used in _cgroup_memory(root))
    return max(0, min([_meminfo(root, "MemAvailable"), *headrooms]))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores: a second thread on one adds no bandwidth, only waiting.

    Beside performance cores, a cluster of efficiency cores counts as one.
    """
    fast, slow = cores_by_kind(root)
    cores = fast + slow // CORES_IN_CLUSTER if fast else slow
    return max(1, min(cores, cpu_quota(root)))


def cores_by_kind(root: Path = Path("/")) -> tuple[int, int]:
    """Of the physical cores that the process may run on: the others, and the efficiency cores."""
    allowed = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    efficient = _listed_cpus(_text(root / "sys/devices/cpu_atom/cpus"))
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    fast, slow = (
        len({_text(root / topology.format(cpu)) or cpu for cpu in cpus})
        for cpus in (set(allowed) - efficient, set(allowed) & efficient)
    )
    return fast, slow


def cpu_quota(root: Path = Path("/")) -> int:
    """In whole cores."""
    cores = UNLIMITED
    for folder in _cgroup_folders(root, "cpu"):
        quota = _text(folder / "cpu.max").split() or [
            _text(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if all(number.isdigit() for number in quota):
            cores = min(cores, int(quota[0]) // int(quota[1]))
    return cores


def _listed_cpus(ranges: str) -> set[int]:
    """As in 16-23,28."""
    ends = (part.split("-") for part in ranges.split(",") if part)
    return {cpu for end in ends for cpu in range(int(end[0]), int(end[-1]) + 1)}


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1}


def _meminfo(root: Path, key: str) -> int:
    kibibytes = _table(root / "proc/meminfo").get(key)
    if kibibytes is None:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return kibibytes << 10


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The process's group and all above it, since any of them may set the limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _cgroup_memory(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit, with the use that cannot be reclaimed."""
    for folder in _cgroup_folders(root, "memory"):
        for limit_name, usage_name, prefix in _CGROUP_FILES:
            limit, usage = _text(folder / limit_name), _text(folder / usage_name)
            if limit.isdigit() and usage.isdigit() and int(limit) < UNLIMITED:
                stat = _table(folder / "memory.stat")
                cache = sum(stat.get(prefix + key, 0) for key in ("active_file", "inactive_file"))
                yield int(limit), int(usage) - cache
