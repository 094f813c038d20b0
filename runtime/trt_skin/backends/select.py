"""Choose and open a back end. Nothing heavy is imported until one is opened."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from trt_skin.backends.base import Backend, BackendOptions, brief
from trt_skin.backends.cuda import presence
from trt_skin.backends.host_steps import HostSteps, HostStepsBackend
from trt_skin.backends.multi_gpu import MultiGpuBackend
from trt_skin.bundle import Bundle, BundleGraph
from trt_skin.errors import BackendError, needs_extra
from trt_skin.system import load_plugin

log = logging.getLogger(__name__)


class Choice(NamedTuple):
    name: str
    device: str  # "cpu" or "cuda"
    precisions: tuple[str, ...]  # the default first


CHOICES = (  # the fastest first
    Choice("tensorrt", "cuda", ("fp16", "fp32", "int8")),
    Choice("torch", "cuda", ("fp16", "fp32")),
    Choice("onnxruntime", "cuda", ("fp32", "fp16", "int8")),
    Choice("openvino", "cpu", ("bf16", "fp32")),
    Choice("onnxruntime", "cpu", ("fp32", "int8")),
)
NAMES = ("auto", "tensorrt", "onnxruntime", "openvino", "torch")
PRECISIONS = ("fp32", "fp16", "bf16", "int8")

_BUILT_IN = {
    "tensorrt": "trt_skin.backends.tensorrt:TensorRtBackend",
    "onnxruntime": "trt_skin.backends.onnxruntime:OnnxRuntimeBackend",
    "openvino": "trt_skin.backends.openvino:OpenVinoBackend",
}
_EXTRAS = {"torch": "train"}  # the others' extras bear the back end's name


def precisions_of(name: str, device: str) -> tuple[str, ...]:
    return next(each.precisions for each in CHOICES if each[:2] == (name, device.partition(":")[0]))


def open_backend(
    bundle: Bundle,
    name: str = "auto",
    devices: Sequence[str] = (),
    precision: str | None = None,
    engine: str | os.PathLike[str] | None = None,
    device_decode: bool = False,
) -> Backend:
    """Open `name` on each of `devices`. What is asked for by name runs or raises `BackendError`."""
    if name not in NAMES:
        raise BackendError(f"there is no back end '{name}': choose from {', '.join(NAMES)}")
    if precision not in (None, *PRECISIONS):
        raise BackendError(
            f"there is no precision '{precision}': choose from {', '.join(PRECISIONS)}"
        )
    if engine is not None:
        if name not in ("auto", "tensorrt"):
            raise BackendError(f"{name} cannot run an engine: use the tensorrt back end")
        name = "tensorrt"
    if device_decode and name not in ("auto", "tensorrt", "torch"):
        raise BackendError(f"{name} cannot decode on a GPU: use the tensorrt or torch back end")
    devices = checked_devices(devices)
    options = BackendOptions(
        None, precision, None if engine is None else Path(engine), device_decode
    )
    if name != "auto":
        return _open(bundle, name, devices, options)

    *preferred, last = auto_choices(devices, precision, device_decode)
    for choice in preferred:
        try:
            return _open(bundle, choice.name, devices or [_first_device(choice)], options)
        except BackendError as error:
            log.warning("passing over %s on %s: %s", choice.name, choice.device, error)
    return _open(bundle, last.name, devices or [_first_device(last)], options)


def auto_choices(
    devices: Sequence[str] = (), precision: str | None = None, device_decode: bool = False
) -> list[Choice]:
    """What `auto` tries, in order: each is installed, and has the device and the precision."""
    kinds = {device.partition(":")[0] for device in devices}
    kinds = kinds or ({"cuda", "cpu"} if presence.gpu_count() else {"cpu"})
    choices = [
        choice
        for choice in CHOICES
        if choice.device in kinds
        and precision in (None, *choice.precisions)
        and (choice.name in ("tensorrt", "torch") or not device_decode)
        and is_installed(choice)
    ]
    if not choices:
        wanted = " with ".join(filter(None, [precision, "GPU decoding" if device_decode else None]))
        raise BackendError(
            f"no installed back end runs {wanted or 'the model'} on {' or '.join(sorted(kinds))}: "
            "`trt-skin doctor` lists what can run and what to install"
        )
    return choices


def is_installed(choice: Choice) -> bool:
    if choice.name == "tensorrt":
        modules = presence.TENSORRT_MODULES
        return presence.installed("cuda.bindings") and any(map(presence.installed, modules))
    if choice.name == "torch":
        return all(map(presence.installed, ("torch", "timm", "cuda.bindings")))
    if choice[:2] == ("onnxruntime", "cuda"):
        try:
            return bool(version("onnxruntime-gpu"))
        except PackageNotFoundError:
            return False
    return presence.installed(choice.name)


def _first_device(choice: Choice) -> str:
    return "cuda:0" if choice.device == "cuda" else "cpu"


def checked_devices(devices: Sequence[str]) -> list[str]:
    """The devices as `cpu` or `cuda:N`, each of which is present."""
    checked = []
    for device in [devices] if isinstance(devices, str) else devices:
        if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", device)):
            raise BackendError(f"there is no device '{device}': give cpu, or cuda:N for a GPU")
        if device == "cpu":
            checked.append(device)
            continue
        ordinal = int(match[1] or 0)
        presence.require_gpu(ordinal)
        checked.append(f"cuda:{ordinal}")
    if len(set(checked)) < len(checked) or ("cpu" in checked and len(checked) > 1):
        raise BackendError(
            f"cannot share work among {', '.join(checked)}: give cpu alone, or each GPU once"
        )
    return checked


def _imported(name: str) -> Callable[[BundleGraph, BackendOptions], Backend]:
    try:
        if name in _BUILT_IN:
            return resolve_name(_BUILT_IN[name])
        return load_plugin("backends", name)
    except ModuleNotFoundError:  # the caller names the extra
        raise
    except (ImportError, OSError) as error:  # one of its shared libraries does not load
        raise BackendError(f"{name} does not import ({brief(error)}): install it again") from error


def _open(bundle: Bundle, name: str, devices: Sequence[str], options: BackendOptions) -> Backend:
    with needs_extra(_EXTRAS.get(name, name), BackendError), ExitStack() as opened:
        make = _imported(name)
        steps, graphs = HostSteps(bundle.metadata.host_steps), []
        for graph in bundle.graphs():
            backends = []
            for device in devices or [None]:  # type: ignore[list-item]
                backends.append(make(graph, replace(options, device=device)))
                opened.callback(backends[-1].close)
            graphs.append(backends[0] if len(backends) == 1 else MultiGpuBackend(backends))
        opened.pop_all()
    return HostStepsBackend(steps, graphs) if bundle.metadata.host_steps else graphs[0]
