"""One run of `bench`: every measurement, gathered into a report."""

import math
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import click
import cv2

from trt_skin import Model
from trt_skin.errors import TrtSkinError, needs_extra
from trt_skin.outputs.options import OutputOptions
from trt_skin_benchmarks import machine, ours, process, targets
from trt_skin_benchmarks.rivals.script import Rival
from trt_skin_benchmarks.timing import Trial, interleave, ratio, seconds
from trt_skin_benchmarks.workloads import Workload

FORMAT_VERSION = 1
OURS = "trt-skin infer"
Job = Callable[[Path, Path], None]  # from a folder of images to an output folder


@dataclass(frozen=True)
class Suite:
    model: Model
    flags: Sequence[str]  # what makes the command load the same model
    span: float  # seconds for each trial
    rounds: int

    def run(self, workloads: list[Workload], with_rivals: bool, growth: bool) -> dict[str, Any]:
        first = workloads[0]
        report: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "machine": machine.describe(),
            "bundle": self.model.bundle.digest,
            "backend": str(self.model.backend),
            "rounds": self.rounds,
        }
        rivals: list[Rival] = []
        if with_rivals:
            if not all(cv2.haveImageReader(str(f)) for each in workloads for f in each.files):
                raise TrtSkinError("the rivals' OpenCV cannot read these files: give JPEGs or PNGs")
            _say("Preparing the rivals; their first export takes a few minutes")
            with needs_extra("bench"):
                from trt_skin_benchmarks.rivals import checks, lineup
            rivals = lineup.lineup(self.model.bundle)
            report["rivals"] = {rival.name: rival.settings() for rival in rivals}
            report["budget"] = checks.budget(self.model, first.files[0], self.span, self.rounds)
            report["arithmetic"] = checks.arithmetic(self.model, self.span)
        report["workloads"] = {each.name: self._workload(each, rivals) for each in workloads}
        _say("Timing batches and start-up, and measuring memory")
        report["model_by_batch"] = ours.by_batch(self.model, first.files[0], self.span)
        report["start_up_seconds"] = process.start_up(first.files[0], self.flags, self.rounds)
        report["memory"] = self._memory(workloads, growth)
        studied = self.model.bundle.metadata.host_steps  # the targets are not set for such a model
        return report | {"targets": [] if studied else targets.judge(report)}

    def _workload(self, workload: Workload, rivals: list[Rival]) -> dict[str, Any]:
        _say(f"Timing {len(workload.files)} {workload.name} images")
        model, files = self.model, workload.files
        jobs: dict[str, Job] = {
            OURS: partial(ours.infer, model),
            f"{OURS} --no-masks": partial(ours.infer, model, settings=OutputOptions(masks=False)),
            "trt-skin stream()": partial(ours.stream, model),
        }
        jobs |= {rival.name: rival.run for rival in rivals}
        trials = {name: self._trial(job, workload) for name, job in jobs.items()}
        rates = interleave(trials, self.rounds)
        found = {
            **workload.describe(),
            "images_per_second": {name: statistics.median(r) for name, r in rates.items()},
            "rounds": rates,
            "latency_ms": ours.latency(model, files, self.span),
            "stage_ms": ours.stages(model, files, self.span),
        }
        return found | (self._against(rivals, rates, files) if rivals else {})

    def _against(
        self, rivals: list[Rival], rates: dict[str, list[float]], files: Sequence[Path]
    ) -> dict[str, Any]:
        from trt_skin_benchmarks.rivals import checks

        slowest_first = sorted(rivals, key=lambda rival: statistics.median(rates[rival.name]))
        fastest = {rival.family: rival for rival in slowest_first}
        loops = [r for r in rivals if r.family == targets.SAME and r.workers == 1]
        return {
            "speed_up": {name: ratio(rates[OURS], rates[r.name]) for name, r in fastest.items()},
            "agreement": checks.agreement(self.model, fastest[targets.SAME], files),
            "rival_latency": checks.latency_ratio(self.model, loops, files, self.span, self.rounds),
        }

    def _trial(self, job: Job, workload: Workload) -> Trial:
        """Warm the job up, and give it as many whole passes over the files as fill the span."""

        def timed(passes: int) -> float:
            with tempfile.TemporaryDirectory(dir=workload.scratch) as output:
                return seconds(job, workload.folder(passes), Path(output))

        passes = math.ceil(self.span / min(timed(1), timed(1)))
        return lambda: passes * len(workload.files) / timed(passes)

    def _memory(self, workloads: list[Workload], growth: bool) -> dict[str, float]:
        def peak(workload: Workload, images: int) -> float:
            folder = workload.folder(math.ceil(images / len(workload.files)))
            return process.peak_megabytes(folder, self.flags) or 0.0

        peaks = [peak(workload, 32) for workload in workloads]
        found = {}
        if growth and peaks[0]:
            peaks += [peak(workloads[0], images) for images in (2_000, 20_000)]
            found["growth_percent"] = 100 * (peaks[-1] / peaks[-2] - 1)
        return found | ({"peak_megabytes": max(peaks)} if peaks[0] else {})


def _say(text: str) -> None:
    click.echo(text, err=True)
