"""What this machine and this installation offer: cores, the cache's place and plug-ins."""

import os
from functools import cache
from importlib.metadata import EntryPoints, distribution
from pathlib import Path
from typing import Any

import platformdirs

THREADS_ALONE = 4  # the most that one image uses, since its layers are small


def core_count() -> int:
    """The cores that this process may use, or `TRT_SKIN_THREADS` if that is set."""
    if (threads := os.environ.get("TRT_SKIN_THREADS", "")).isdecimal() and int(threads):
        return int(threads)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def registered(group: str) -> EntryPoints:
    """The entry points of `commands` or `backends`, none of them loaded."""
    return distribution("trt-skin").entry_points.select(group=f"trt_skin.{group}")


def load_plugin(group: str, name: str) -> Any:
    return registered(group)[name].load()


def cache_folder() -> Path:
    """Where engines and other files that can be rebuilt are kept."""
    return Path(os.environ.get("TRT_SKIN_CACHE") or platformdirs.user_cache_dir("trt-skin", False))
