"""The `trt-skin build` command."""

import re
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import click

from trt_skin.backends.cuda import presence
from trt_skin.errors import BackendError

if TYPE_CHECKING:
    from trt_skin.backends.cuda.engine_file import EngineInfo
    from trt_skin_export.engine.build import Target


@click.command(epilog="Example: trt-skin build --arch sm86 --arch sm89 -o engines")
@click.option("--model", metavar="BUNDLE", help="A bundle's folder.  [default: shipped]")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write to.  [default: the cache that infer uses]",
)
@click.option(
    "--arch",
    "architectures",
    multiple=True,
    metavar="smNN",
    help="Build with TensorRT for RTX for this architecture, with no GPU; may be repeated. "
    "Without -o, one engine covers all from Ampere on.  "
    "[default: this machine's GPU, or else Ampere and later]",
)
@click.option("--device", metavar="cuda:N", help="The GPU to build for.  [default: cuda:0]")
@click.option(
    "--precision", type=click.Choice(["fp16", "fp32", "int8"]), default="fp16", show_default=True
)
@click.option(
    "--farm",
    type=click.Choice(["auto", "fused", "layers"]),
    default="auto",
    show_default=True,
    help="How FARM's attention runs. With TensorRT 11, auto times both and keeps the faster.",
)
@click.option("--overwrite", is_flag=True, help="Replace another model's engine in the folder.")
def build(
    model: str | None,
    output: Path | None,
    architectures: tuple[str, ...],
    device: str | None,
    precision: str,
    farm: str,
    overwrite: bool,
) -> None:
    """Build a TensorRT engine for each of a bundle's graphs, and print its path."""
    from trt_skin.bundle import Bundle

    if not presence.installed("cuda.bindings"):
        raise BackendError(
            "building needs TensorRT: add the 'tensorrt' extra on a machine with a GPU, or the "
            "'rtx' extra on any (in a checkout, pip install '.[rtx]')"
        )
    from trt_skin_export.engine.build import build_engine, cache_path

    bundle = Bundle.open(model)
    wanted = _target([re.sub(r"^(sm)?_?|\.", "", each.lower()) for each in architectures], device)
    if output is None:
        _require_cache_is_used(wanted)
    targets = wanted.for_cache() if output is None else [wanted]
    jobs = []
    for target, graph in product(targets, bundle.graphs()):
        name = f"{graph.name}-{precision}-{'-'.join(target.architectures)}.engine"
        path = cache_path(graph, precision, target) if output is None else output / name
        if output is not None and not overwrite:
            _require_ours(path, graph.digest)
        jobs.append((target, graph, path))
    for target, graph, path in jobs:
        path.parent.mkdir(parents=True, exist_ok=True)  # fail now, not after the build
        aim = target.gpu.name if target.gpu else ", ".join(target.architectures)
        click.echo(f"Building the {precision} engine for {aim} with {target.library}", err=True)
        engine = build_engine(graph, precision, target, path, farm)
        if graph.metadata.network["segmenter"].get("farm"):
            _report(engine.info)
        click.echo(path)


def _target(numbers: list[str], device: str | None) -> "Target":
    from trt_skin.backends.cuda.device import Gpu
    from trt_skin.backends.cuda.library import RTX, load_library
    from trt_skin.backends.select import checked_devices
    from trt_skin_export.engine.build import AMPERE_AND_LATER, Target

    for number in numbers:
        if not (number.isdecimal() and int(number) >= 75):
            raise BackendError(f"--arch takes sm75 (Turing) or later, not '{number}': try sm86")
    architectures = [f"sm{number}" for number in numbers]
    if device is not None and (architectures or not device.startswith("cuda")):
        raise BackendError("--device takes cuda:N, and does not go with --arch: give one of them")
    if device is not None or presence.gpu_count():
        gpu = Gpu.at(int(checked_devices([device or "cuda:0"])[0].partition(":")[2]))
        if not architectures or (
            architectures == [gpu.architecture] and not presence.installed(RTX)
        ):
            return Target.of(gpu)
    if not presence.installed(RTX):
        raise BackendError(
            "only TensorRT for RTX builds for a GPU that is not in this machine: "
            "add the 'rtx' extra (in a checkout, pip install '.[rtx]')"
        )
    return Target.rtx(load_library(RTX), architectures or AMPERE_AND_LATER)


def _require_ours(path: Path, digest: str) -> None:
    """Engines of all models have the same names, and one can take minutes to make again."""
    from trt_skin.backends.cuda.engine_file import EngineInfo

    if not path.exists():
        return
    try:
        if EngineInfo.read(path)[0].bundle == digest:
            return
        whose = "is another model's engine"
    except BackendError:
        whose = "exists, and nothing says which model it is for"
    raise BackendError(f"{path} {whose}: give another folder, or --overwrite")


def _require_cache_is_used(target: "Target") -> None:
    from trt_skin.backends.cuda.library import STANDARD

    if target.library.is_rtx and presence.installed(STANDARD):
        raise BackendError(
            "infer prefers TensorRT 11, so it would not look for this engine in the cache: "
            "give -o DIR, then infer --engine"
        )


def _report(info: "EngineInfo") -> None:
    names = {"layers": "standard layers", "fused": "the fused kernel"}
    for kind, times in info.milliseconds.items():
        each = ", ".join(f"{time:.3f} ms at batch {size}" for size, time in times.items())
        click.echo(f"With FARM as {names[kind]}: {each}", err=True)
    click.echo(f"The engine runs FARM as {names['fused' if info.plugin else 'layers']}", err=True)
