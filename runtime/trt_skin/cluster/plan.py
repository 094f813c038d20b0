"""How many actors a cluster gets, and which inputs go to them together."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from trt_skin.errors import TrtSkinError
from trt_skin.sources.inputs import Task

RETRIES = 10  # of a chunk: a machine that kills every actor must not keep a run going for ever

_SMALLEST_CHUNK = 4
# Inputs in a chunk: enough to hide Ray's cost for a task, and little to lose with a worker.
_FOR_A_CORE, _FOR_A_GPU = 96, 1024


@dataclass(frozen=True)
class Actors:
    count: int
    cores: int  # for each
    gpus: int  # for each: 0 or 1

    @property
    def chunk_size(self) -> int:
        return _FOR_A_GPU if self.gpus else min(_FOR_A_GPU, _FOR_A_CORE * self.cores)


def plan_actors(
    nodes: list[Mapping[str, float]], options: dict[str, Any], cores: int | None
) -> Actors:
    """One for each GPU of the `nodes`, with its share of the cores, or else one for each core."""
    devices, backend = set(options["device"]), options["backend"]
    if not devices <= {"cpu"} and devices != {"cuda"}:
        raise TrtSkinError(
            "Ray gives each actor its GPU: use --device cuda or cpu, "
            "and choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    with_gpus = [node for node in nodes if node.get("GPU")]
    if "cuda" in devices and not with_gpus:
        raise TrtSkinError("the Ray cluster has no GPU: add one, or leave out --device cuda")
    gpus = int(bool(with_gpus) and "cpu" not in devices and backend != "openvino")
    if gpus:
        cores = cores or max(1, int(min(node.get("CPU", 0) // node["GPU"] for node in with_gpus)))
        count = sum(min(node["GPU"], node.get("CPU", 0) // cores) for node in with_gpus)
    else:
        cores = cores or 1
        count = sum(node.get("CPU", 0) // cores for node in nodes)
    if not count:
        raise TrtSkinError(
            f"no machine of the Ray cluster has {cores} core(s) for an actor: "
            "lower --actor-cores, or start the cluster's workers first"
        )
    return Actors(int(count), cores, gpus)


def chunks(tasks: Iterable[Task], actors: Actors) -> Iterator[list[Task]]:
    """Chunks grow as the listing goes on, so that a short one still spreads over every actor."""
    chunk: list[Task] = []
    for seen, task in enumerate(tasks):
        if isinstance(path := task.input.content, str):  # actors have working folders of their own
            task = replace(task, input=replace(task.input, content=os.path.join(os.getcwd(), path)))
        chunk.append(task)
        size = min(actors.chunk_size, max(_SMALLEST_CHUNK, seen // (2 * actors.count)))
        if len(chunk) >= size or task.input.kind == "video":
            yield chunk
            chunk = []
    if chunk:
        yield chunk
