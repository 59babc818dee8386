"""The memory and cores that this process may use, which in a container are not the machine's."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of cgroup v2 and v1: the limit, the use, and the prefix of the names in memory.stat
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


@contextmanager
def importing() -> Iterator[None]:
    """Keeps the garbage collector off large imports, for good: all that they make will last.

    It exempts every older object too, so it is for the start of our own processes.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def total_memory() -> int:
    """Bytes of host memory, or the lowest cgroup limit on them."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    """Bytes of host memory that can still be taken without swapping or being killed."""
    left = (max(limit - used, 0) for limit, used in _memory_limits())
    return min([psutil.virtual_memory().available, *left])


def cores() -> int:
    """The cores that this process may run on, or as many as its cgroup's CPU quota pays for."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    counts = [count or 1]
    for folder in _cgroups("cpu"):
        quota = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if quota and quota[0].isdecimal():  # "max" and -1 mean no limit
            counts.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(counts)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit with its use. Cached files do not count: the kernel drops them to make room."""
    for folder in _cgroups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            limit, use = _words(folder / limit_file), _words(folder / use_file)
            if limit and use and limit[0].isdecimal():
                words = _words(folder / "memory.stat")
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cached = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield int(limit[0]), int(use[0]) - cached


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, whose limits all apply.

    A container often sees its own cgroup at the root, so some of the folders may not exist.
    """
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, place = line.split(":", 2)  # v2 names no controllers
        if not controllers or controller in controllers.split(","):
            own = Path(place.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
