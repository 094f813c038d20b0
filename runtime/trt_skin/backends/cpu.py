"""What the CPU back ends share."""

import os

THREADS_ALONE = 4  # the most that one image uses, since its layers are small


def core_count() -> int:
    """The cores that this process may use, or `TRT_SKIN_THREADS` if that is set."""
    if (threads := os.environ.get("TRT_SKIN_THREADS", "")).isdecimal() and int(threads):
        return int(threads)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
