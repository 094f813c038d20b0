"""The `trt-skin doctor` command."""

from collections.abc import Iterator
from typing import NamedTuple

import click

from trt_skin.errors import BundleError, TrtSkinError

# What each optional package adds, by its distribution's name.
_OPTIONAL = {
    "tensorrt": ("tensorrt", "the fastest GPU path, with the fused FARM kernel"),
    "tensorrt-rtx": ("rtx", "engines for RTX cards, built with no GPU"),
    "nvidia-nvimgcodec-cu13": ("nvjpeg", "JPEG decoding on the GPU"),
    "openvino": ("openvino", "a faster CPU back end"),
    "torch": ("train", "training, export and the torch back end"),
    "pydicom": ("dicom", "DICOM files"),
    "pi-heif": ("heic", "HEIC photos"),
    "scikit-image": ("saliency", "bundles with Khan et al.'s saliency masks"),
    "ray": ("ray", "infer --ray"),
    "fastapi": ("serve", "the HTTP server"),
}
# Distributions that write to the same folder, so that the last one installed breaks the other.
_RIVALS = (
    ("onnxruntime", "onnxruntime-gpu"),
    (
        "opencv-python-headless",
        "opencv-python",
        "opencv-contrib-python-headless",
        "opencv-contrib-python",
    ),
)


class Finding(NamedTuple):
    topic: str
    text: str
    fault: bool = False  # something is broken, as opposed to merely absent


@click.command(epilog="Example: trt-skin doctor --model my-bundle")
@click.option("--model", help="A bundle's folder.  [default: the shipped one]")
@click.pass_context
def doctor(context: click.Context, model: str | None) -> None:
    """Say what is installed, what will be used and how to fix what is missing.

    The exit status is 1 if something is broken, and 0 if it is only absent.
    """
    faults = 0
    for findings in (_model(model), _packages(), _gpus(), _choice(model)):
        for finding in findings:
            faults += finding.fault
            click.echo(f"{finding.topic:<24}{'PROBLEM: ' * finding.fault}{finding.text}")
        click.echo()
    click.echo(f"Problems found: {faults}" if faults else "No problems found")
    context.exit(1 if faults else 0)


def _version(distribution: str) -> str | None:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def _model(name: str | None) -> Iterator[Finding]:
    import platform

    from trt_skin.backends.host_steps import HostSteps
    from trt_skin.bundle import Bundle
    from trt_skin.system import cache_folder

    python = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Finding("trt-skin", f"{_version('trt-skin')} on {python}")
    try:
        bundle = Bundle.open(name)
        classes = ", ".join(bundle.metadata.classes)
        (folder,) = {graph.path.parent for graph in bundle.graphs()}  # checks their hashes
        HostSteps(bundle.metadata.host_steps)
        yield Finding("model", f"{folder} ({classes})")
    except TrtSkinError as error:
        yield Finding("model", str(error), fault=True)
    engines = len(list(cache_folder().glob("engines/*.engine")))
    yield Finding("cache", f"{cache_folder()} (engines: {engines})")


def _packages() -> Iterator[Finding]:
    for rivals in _RIVALS:
        present = [name for name in rivals if _version(name)]
        if len(present) == 1:
            yield Finding(present[0], str(_version(present[0])))
        elif present:
            text = (
                f"{' and '.join(present)} overwrite each other: "
                f"pip uninstall {' '.join(present)}, then pip install {present[-1]}"
            )
            yield Finding(rivals[0], text, fault=True)
        else:
            yield Finding(rivals[0], f"not installed by pip: if it fails, pip install {rivals[0]}")
    for name, (extra, use) in _OPTIONAL.items():
        yield Finding(name, _version(name) or f"absent; the '{extra}' extra adds {use}")
    yield Finding("", "In a checkout, pip install '.[NAME]' adds an extra.")


def _gpus() -> Iterator[Finding]:
    from trt_skin.backends.cuda import presence

    if not (count := presence.gpu_count()):
        yield Finding("GPU", "none; if there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES")
    elif not presence.installed("cuda.bindings"):
        yield Finding("GPU", f"{count} found; the 'tensorrt' extra puts them to use")
    else:
        from trt_skin.backends.cuda.device import Gpu

        for ordinal in range(count):
            try:
                gpu = Gpu.at(ordinal)
            except TrtSkinError as error:
                yield Finding(f"cuda:{ordinal}", str(error), fault=True)
                continue
            text = f"{gpu.name}, {gpu.architecture}, {gpu.memory / 2**30:.0f} GiB"
            yield Finding(f"cuda:{ordinal}", f"{text}, driver for CUDA {gpu.cuda_version}")
            if float(gpu.cuda_version) < 13:
                yield Finding("driver", "too old for CUDA 13: install 580 or later", fault=True)


def _choice(folder: str | None) -> Iterator[Finding]:
    from trt_skin.backends.select import auto_choices

    try:
        for choice in auto_choices():
            try:
                if choice.device == "cuda":  # opening it could mean minutes of building
                    farm = _farm(choice.name)
                    text = f"{choice.name} on cuda:0, {choice.precisions[0]}, FARM as {farm}"
                else:
                    text = _opened(choice.name, folder)
            except (TrtSkinError, ImportError) as error:
                yield Finding(choice.name, str(error), fault=True)
            else:
                yield Finding("infer will use", text)
                return
    except TrtSkinError as error:
        yield Finding("infer", str(error), fault=True)


def _opened(backend: str, folder: str | None) -> str:
    from contextlib import closing

    from trt_skin.backends.select import open_backend
    from trt_skin.bundle import Bundle
    from trt_skin.workers.worker import warm_up

    try:
        bundle = Bundle.open(folder)
        with closing(open_backend(bundle, backend, ["cpu"])) as opened:
            warm_up(opened, bundle)  # OpenVINO compiles only now
            return str(opened)
    except BundleError:  # reported above
        return f"{backend} on cpu"


def _farm(backend: str) -> str:
    """How a GPU back end runs FARM's attention. Raises if it cannot run on the first GPU."""
    if backend == "tensorrt":
        from trt_skin.backends.cuda.device import Gpu
        from trt_skin.backends.cuda.library import load_library

        library = load_library()
        library.require_support(Gpu.at(0).architecture)
        if library.is_rtx:
            return f"standard layers ({library} has no plugins)"
        return f"the fused kernel, unless {library} times standard layers as faster"
    if backend == "torch":
        from trt_skin.system import load_plugin

        return load_plugin("backends", "torch").farm_on("cuda:0")
    return "standard layers"
