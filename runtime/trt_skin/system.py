"""What this machine and this installation offer: cores, memory, the cache's place and plug-ins."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoints, distribution
from itertools import product
from pathlib import Path
from typing import Any

THREADS_ALONE = 4  # the most that one image uses, since its layers are small

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def core_count() -> int:
    """The cores that this process may keep busy, or `TRT_SKIN_THREADS` if that is set."""
    if (threads := os.environ.get("TRT_SKIN_THREADS", "")).isdecimal() and int(threads):
        return int(threads)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_core_quotas()])


@cache
def memory_limit() -> int:
    """The machine's memory in bytes, or its container's limit if that is less."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().total)
    limits = _control_files("memory", "memory.max", "memory.limit_in_bytes")
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(words[0]) for _, words in limits if words[0].isdecimal())])


@cache
def _core_quotas() -> list[int]:
    """`docker run --cpus 2` leaves every core in sight, and stops the process for part of each."""
    quotas = []
    for folder, (quota, *period) in _control_files("cpu", "cpu.max", "cpu.cfs_quota_us"):
        if quota.isdecimal():  # and not "max" or -1
            length = period[0] if period else (folder / "cpu.cfs_period_us").read_text()
            quotas.append(math.ceil(int(quota) / int(length)))
    return quotas


def _control_files(controller: str, *names: str) -> Iterator[tuple[Path, list[str]]]:
    """The words in these files of this process's control group and those above it, on Linux."""
    try:
        groups = [line.split(":", 2) for line in _OWN_GROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in groups:
        if controllers and controller not in controllers.split(","):
            continue
        # Version 1 has a tree for each controller. In a container, the tree's root is its group.
        root, group = _GROUPS / (controller if controllers else ""), Path(path.lstrip("/"))
        for folder, name in product([group, *group.parents], names):
            with suppress(OSError):
                yield root / folder, (root / folder / name).read_text().split()


def in_forked_child(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=action)


@cache
def registered(group: str) -> EntryPoints:
    """The entry points of `commands` or `backends`, none of them loaded."""
    return distribution("trt-skin").entry_points.select(group=f"trt_skin.{group}")


def load_plugin(group: str, name: str) -> Any:
    return registered(group)[name].load()


def origin() -> str | None:
    """The git repository that this trt-skin was installed from, if its installer noted one."""
    from urllib.request import url2pathname

    noted = json.loads(distribution("trt-skin").read_text("direct_url.json") or "{}")
    url = noted.get("url", "")
    is_clone = (
        "dir_info" in noted and Path(url2pathname(url.removeprefix("file:")), ".git").exists()
    )
    return url if is_clone or "vcs_info" in noted else None


def cache_folder() -> Path:
    """Where engines and other files that can be rebuilt are kept."""
    import platformdirs

    return Path(os.environ.get("TRT_SKIN_CACHE") or platformdirs.user_cache_dir("trt-skin", False))
