"""Times the FARM kernel against its rivals and its floor: `python -m trt_skin_benchmarks.farm`."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from trt_skin.errors import needs_extra
from trt_skin_kernels import MAX_SIZE

with needs_extra("train", SystemExit):
    import torch
    from torch import Tensor

    from trt_skin_kernels.torch_op import (
        farm_attention,
        farm_attention_layers,
        supports_kernel,
        uses_kernel,
    )

BATCHES = (1, 8, 64)
SHAPES = ((192, 7), (192, 14), (192, 16))
TARGETS = {"times_eager": 3.0, "times_compiled": 2.0}
FILLING_TARGETS = {"share_of_floor": 0.7}
SAMPLES = 15


@dataclass(frozen=True)
class Workload:
    """The sizes that depend on the device. A CPU only rehearses, so its sizes are small."""

    dtype: torch.dtype
    filling_bytes: int  # far more than any cache holds
    matrix_side: int  # of the product that measures the arithmetic rate
    calls_per_graph: int  # at small batches, so that starting a graph does not count


WORKLOADS = {
    "cuda": Workload(torch.float16, filling_bytes=2**30, matrix_side=4096, calls_per_graph=50),
    "cpu": Workload(torch.float32, filling_bytes=2**22, matrix_side=128, calls_per_graph=1),
}


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call."""

    p10: float
    median: float
    p90: float


@dataclass(frozen=True)
class Rates:
    """What the device was measured to reach."""

    bytes_per_us: float
    operations_per_us: float

    def floor_us(self, maps: int, size: int, item_bytes: int) -> float:
        """The time to read four maps and write one, or to form three products, if that is more."""
        moved, operations = 5 * maps * size**2 * item_bytes, 6 * maps * size**3
        return max(moved / self.bytes_per_us, operations / self.operations_per_us)


def time_calls(function: Callable[[], object], device: torch.device, calls: int = 1) -> Timing:
    """Times `calls` calls in a row, replayed from one CUDA graph on a GPU."""

    def run() -> None:
        for _ in range(calls):
            function()

    run()  # loads, compiles and tunes, none of which a capture allows
    sample = _graph_timer(run) if device.type == "cuda" else partial(_wall_us, run)
    sample()
    samples = [sample() / calls for _ in range(SAMPLES)]
    return Timing(*np.percentile(samples, [10, 50, 90]).tolist())


def _wall_us(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e6


def _graph_timer(run: Callable[[], None]) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sample() -> float:
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    return sample


def measure_rates(device: torch.device) -> Rates:
    """The better bandwidth of a copy and a plain read, and the rate of a large matrix product."""
    work = WORKLOADS[device.type]
    data = torch.rand(work.filling_bytes // 4, dtype=torch.float32, device=device)
    copy_us = time_calls(partial(torch.empty_like(data).copy_, data), device).median
    read_us = time_calls(data.sum, device).median
    matrix = torch.randn(work.matrix_side, work.matrix_side, dtype=work.dtype, device=device)
    product_us = time_calls(partial(torch.matmul, matrix, matrix), device).median
    return Rates(
        bytes_per_us=max(2 * data.nbytes / copy_us, data.nbytes / read_us),
        operations_per_us=2 * work.matrix_side**3 / product_us,
    )


def largest_error(inputs: list[Tensor]) -> float:
    """Against the layers in float64, on the last image, as a share of the largest value."""
    expected = farm_attention_layers(*(x[-1:].double() for x in inputs))
    return float((farm_attention(*inputs)[-1:] - expected).abs().max() / expected.abs().max())


def measure_row(
    shape: tuple[int, int, int, int], device: torch.device, rates: Rates, filling: bool
) -> dict[str, Any]:
    batch, channels, size, _ = shape
    work = WORKLOADS[device.type]
    inputs = [torch.randn(shape, dtype=work.dtype, device=device) for _ in range(4)]
    inputs[0] *= size**-0.5  # keeps the sigmoid unsaturated
    calls = 1 if filling else work.calls_per_graph

    def timed(function: Callable[..., Tensor]) -> Timing:
        return time_calls(partial(function, *inputs), device, calls)

    ours, eager = timed(farm_attention), timed(farm_attention_layers)
    row: dict[str, Any] = {
        "shape": shape,
        "fills_device": filling,
        "fused_kernel": uses_kernel(*inputs),
        "error": largest_error(inputs),
        "ours_us": asdict(ours),
        "eager_us": asdict(eager),
        "times_eager": eager.median / ours.median,
    }
    if filling:
        row["floor_us"] = rates.floor_us(batch * channels, size, work.dtype.itemsize)
        row["share_of_floor"] = row["floor_us"] / ours.median
    else:
        try:
            torch.compiler.reset()  # past a few shapes, it would silently run the layers eagerly
            compiled = timed(torch.compile(farm_attention_layers, dynamic=False, fullgraph=True))
        except RuntimeError as error:  # it needs Triton and a C compiler
            row["compile_error"] = str(error)
        else:
            row |= {
                "compiled_us": asdict(compiled),
                "times_compiled": compiled.median / ours.median,
            }
    if row["fused_kernel"]:
        targets = FILLING_TARGETS if filling else TARGETS
        row["targets_met"] = {key: row[key] >= targets[key] for key in targets if key in row}
    return row


def summary(row: dict[str, Any]) -> str:
    ratios = [f"{key} {row[key]:.2f}" for key in (*TARGETS, *FILLING_TARGETS) if key in row]
    ours = "kernel" if row["fused_kernel"] else "layers"
    return "  ".join([f"{list(row['shape'])}: {ours} {row['ours_us']['median']:.1f} us", *ratios])


@click.command(epilog="Example: python -m trt_skin_benchmarks.farm farm.json --shape 192 7")
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--shape",
    "shapes",
    type=(click.IntRange(min=1), click.IntRange(1, MAX_SIZE)),
    multiple=True,
    default=SHAPES,
    metavar="C H",
    help="Channels and map size; may be repeated.",
)
@click.option("--rehearse", is_flag=True, help="Run on the CPU, with layers in the kernel's place.")
def main(out: Path, shapes: tuple[tuple[int, int], ...], rehearse: bool) -> None:
    """Write the FARM kernel's timings to OUT as JSON, updating it after each row."""
    device = torch.device("cpu" if rehearse else "cuda")
    if not rehearse and not (torch.cuda.is_available() and supports_kernel(device)):
        raise click.UsageError("this needs an NVIDIA GPU from Turing on; --rehearse needs none")
    work = WORKLOADS[device.type]
    torch.manual_seed(0)
    rates = measure_rates(device)
    rows: list[dict[str, Any]] = []
    report = {
        "device": "CPU rehearsal" if rehearse else torch.cuda.get_device_name(device),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "dtype": str(work.dtype),
        "rates": asdict(rates),
        "targets": TARGETS | FILLING_TARGETS,
        "rows": rows,
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    for channels, size in shapes:
        filling_batch = -(-work.filling_bytes // (5 * channels * size**2 * work.dtype.itemsize))
        for batch, filling in [*((batch, False) for batch in BATCHES), (filling_batch, True)]:
            rows.append(measure_row((batch, channels, size, size), device, rates, filling))
            out.write_text(json.dumps(report, indent=2) + "\n", "utf-8")
            click.echo(summary(rows[-1]))


if __name__ == "__main__":
    main()
