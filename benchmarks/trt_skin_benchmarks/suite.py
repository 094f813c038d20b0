"""One run of `bench`: every measurement, gathered into a report."""

import statistics
from collections.abc import Sequence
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
from trt_skin_benchmarks import host, ours
from trt_skin_benchmarks.report import (
    FORMAT_VERSION,
    FREE,
    LOADED,
    OURS,
    SAME,
    Report,
    describe_machine,
    judge,
)
from trt_skin_benchmarks.rivals.script import Rival
from trt_skin_benchmarks.trials import SMALL_SIZE, Contender, Workload, generated, interleave, ratio


@dataclass(frozen=True)
class Suite:
    model: Model
    flags: Sequence[str]  # what makes the command load the same model
    span: float  # seconds for each trial
    rounds: int

    def run(self, workloads: list[Workload], rivals: bool, outputs: bool, growth: bool) -> Report:
        file, scratch = workloads[0].files[0], workloads[0].scratch
        report: Report = {
            "format_version": FORMAT_VERSION,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "machine": describe_machine(),
            "bundle": self.model.bundle.digest,
            "backend": str(self.model.backend),
            "rounds": self.rounds,
        }
        lineup = self._prepare_rivals(workloads, report) if rivals else []
        report["workloads"] = {each.name: self._workload(each, lineup) for each in workloads}
        for each in workloads if outputs else ():
            _say(f"Timing each output on {each.name} images")
            costs = host.output_costs(self.model, each, self.span / 2, self.rounds)
            report["workloads"][each.name]["output_ms"] = costs
        _say("Timing batches and start-up, and measuring memory")
        report["model_by_batch"] = ours.by_batch(self.model, file, self.span)
        report["start_up_seconds"] = ours.start_up(file, self.flags, scratch, self.rounds)
        report["memory"] = {"peak_megabytes": max(map(self._peak_megabytes, workloads))}
        self._add_long_runs(workloads[0], report, growth)
        studied = self.model.bundle.metadata.host_steps  # the targets are not set for such a model
        return report | {"targets": [] if studied else judge(report)}

    def _prepare_rivals(self, workloads: list[Workload], report: Report) -> list[Rival]:
        if not all(cv2.haveImageReader(str(f)) for each in workloads for f in each.files):
            raise TrtSkinError("the rivals' OpenCV cannot read these files: give JPEGs or PNGs")
        _say("Preparing the rivals; their first export takes a few minutes")
        with needs_extra("bench"):
            from trt_skin_benchmarks.rivals import lineup, yolo
        if not yolo.is_installed():
            _say("Leaving YOLO out, as Ultralytics (AGPL) is not installed")
        rivals = lineup.lineup(self.model.bundle)
        report["rivals"] = {rival.name: rival.settings for rival in rivals}
        report["budget"] = lineup.budget(self.model, workloads[0].files[0], self.span, self.rounds)
        report["arithmetic"] = lineup.arithmetic(self.model, self.span)
        return rivals

    def _workload(self, workload: Workload, rivals: list[Rival]) -> Report:
        _say(f"Timing {len(workload.files)} {workload.name} images")
        model, files = self.model, workload.files
        contenders: dict[str, Contender] = {
            OURS: partial(ours.infer, model),
            f"{OURS} --no-masks": partial(ours.infer, model, settings=OutputOptions(masks=False)),
            "trt-skin stream()": partial(ours.stream, model),
        }
        contenders |= {rival.name: rival.run for rival in rivals}
        trials = {name: workload.trial(each, self.span) for name, each in contenders.items()}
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
        from trt_skin_benchmarks.rivals import lineup

        slowest_first = sorted(rivals, key=lambda rival: statistics.median(rates[rival.name]))
        fastest = {rival.family: rival for rival in slowest_first}
        same = [rival for rival in rivals if rival.family == SAME]
        return {
            "speed_up": {name: ratio(rates[OURS], rates[r.name]) for name, r in fastest.items()},
            "agreement": lineup.agreement(self.model, same[0].run, files),
            "rival_latency": lineup.latency_ratio(self.model, same, files, self.span, self.rounds),
        }

    def _peak_megabytes(self, workload: Workload) -> float:
        folder = workload.folder(max(32, len(workload.files)))
        command = ours.infer_command(folder, self.flags, workload.scratch)
        return ours.run_command(command, watch_memory=True).peak_megabytes

    def _add_long_runs(self, workload: Workload, report: Report, growth: bool) -> None:
        if workload.name != "small":  # these would take too long, and cost the main process no more
            files = tuple(generated([SMALL_SIZE] * 12, workload.scratch))
            workload = Workload("small", files, workload.scratch)
        report["host"] = {}
        for name in (FREE, LOADED) if growth else (FREE,):
            _say(f"Streaming {' and '.join(f'{n:,}' for n in host.COUNTS)} small images to {name}")
            report["host"][name] = host.slopes(workload, self.flags, free=name == FREE)
        if growth:
            memory, (few, many) = report["memory"], report["host"][LOADED]["peak_megabytes"]
            memory["peak_megabytes"] = max(memory["peak_megabytes"], few, many)
            memory["growth_percent"] = 100 * (many / few - 1)


def _say(text: str) -> None:
    click.echo(text, err=True)
