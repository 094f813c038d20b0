"""`infer --ray`: the driver lists, names and records, and Ray's actors do the images."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trt_skin.cluster.connection import connected
from trt_skin.decode import budget

if TYPE_CHECKING:
    from trt_skin.cluster.driver import Cluster


@contextmanager
def on_cluster(
    address: str, digest: str, options: dict[str, Any], cores: int | None, output: Path
) -> Iterator["Cluster"]:
    """`options` are for `load`, and must give every actor the bundle of this `digest`."""
    with connected(address), budget.shared() as token:
        from trt_skin.cluster.driver import Cluster

        yield Cluster(digest, options, cores, output, token)
