"""Joining a Ray cluster, or starting one that talks to nothing but this machine."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

from trt_skin.errors import TrtSkinError, needs_extra
from trt_skin.system import core_count

LOCAL = "local"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PATIENCE = 5  # seconds


@contextmanager
def connected(address: str) -> Iterator[None]:
    """`address` is `local` for a new cluster, `auto` for one that runs here, or `HOST:PORT`."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    ray = _import_ray(on_loopback=address == LOCAL or host in _LOOPBACK)
    quiet = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            if address == LOCAL:
                _start(ray, quiet)
            else:
                if host:  # Ray itself would go on trying for many minutes
                    socket.create_connection((host, int(port)), _PATIENCE).close()
                ray.init(address, **quiet)
        except Exception as error:  # a node that is slow to start raises nothing narrower
            cause = str(getattr(error, "strerror", None) or error).partition("\n")[0]
            if address == LOCAL:  # it gives up on a process that needs over 15 s to start
                raise TrtSkinError(
                    f"Ray could not start ({cause}): try again when this machine is less busy, "
                    "or leave out --ray, since one machine does not need it"
                ) from error
            raise TrtSkinError(
                f"cannot reach the Ray cluster '{address}' ({cause}): "
                "check `ray status`, and run this on one of the cluster's machines"
            ) from error
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would skip our last rows
        yield
    finally:
        ray.shutdown()


def _import_ray(on_loopback: bool) -> ModuleType:
    """Ray reads these as it is imported, and the processes that it starts inherit them."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # it prints routine events as errors
    os.environ.setdefault("RAY_worker_niceness", "0")  # or other work starves actors
    if on_loopback:
        # On every system, this makes Ray bind to loopback and not look for its outward address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with needs_extra("ray"):
        import pyarrow  # noqa: F401
        import ray.data

    return ray


def _start(ray: ModuleType, quiet: dict[str, int]) -> None:
    # Even with no dashboard and no usage reports, Ray starts the dashboard's process, which asks
    # the metadata addresses of three clouds where it is. No setting leaves that process out.
    with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
        ray.init(
            LOCAL,
            num_cpus=core_count(),
            resources={"TPU": 0},  # looking for TPUs can ask a metadata address too
            include_dashboard=False,
            **quiet,
        )
