"""`infer --ray`: the driver lists, names and records, and Ray's actors do the images."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trt_skin.bundle import Bundle
from trt_skin.cluster.connection import connected
from trt_skin.decode import budget
from trt_skin.errors import TrtSkinError
from trt_skin.sources.listing import Listing

if TYPE_CHECKING:
    from trt_skin.cluster.driver import Cluster


@contextmanager
def on_cluster(
    address: str,
    listing: Listing,
    options: dict[str, Any],
    cores: int | None,
    needs: Path,
) -> Iterator["Cluster"]:
    """`options` are for `load`. Each actor has `cores`, and must see the folder `needs`."""
    if listing.live or listing.watch:
        raise TrtSkinError("--ray needs a fixed list of inputs: leave it out for a live source")
    bundle = Bundle.open(options["model"]).at(options["sensitivity"], options["threshold"])
    with connected(address), budget.shared() as token:
        from trt_skin.cluster.driver import Cluster

        yield Cluster(bundle, options, cores, needs, token)
