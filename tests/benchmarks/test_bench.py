import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trt_skin as api
from tests.tiny import trt_skin
from trt_skin_benchmarks import host, ours, trials
from trt_skin_benchmarks.report import FREE, LOADED, SAME, USUAL, YOLO, judge
from trt_skin_benchmarks.rivals import lineup, networks, yolo
from trt_skin_benchmarks.rivals.script import Script


def test_contenders_take_turns_and_a_slow_round_does_not_move_the_ratio():
    order = []

    def trial(name, figures):
        return lambda: order.append(name) or figures.pop(0)

    pair = {"a": trial("a", [4, 0.4, 4]), "b": trial("b", [2, 0.2, 0.1])}
    figures = trials.interleave(pair, 3)
    assert "".join(order) == "abbaab"
    assert trials.ratio(figures["a"], figures["b"]) == 2


def test_a_report_with_a_part_of_the_wrong_kind_is_refused(tmp_path):
    (tmp_path / "report.json").write_text('{"format_version": 1, "start_up_seconds": []}')
    assert "not a report" in trt_skin("bench", "--compare", tmp_path, status=2)


def test_targets_are_judged_in_their_own_direction():
    report = {
        "workloads": {"small": {"speed_up": {SAME: 1, YOLO: 1.9, USUAL: 9}}},
        "host": {FREE: {"microseconds": 60, "mean_batch": 20}},
        "start_up_seconds": {"--help": 0.1, "infer": 1.2},
    }
    verdicts = [(row["value"], row["met"]) for row in judge(report)]
    assert verdicts == [(1.9, False), (9, True), (60, False), (20, True), (0.1, True), (1.2, False)]


def test_a_folder_of_links_stays_within_what_ntfs_allows(tmp_path):
    (file := tmp_path / "a.jpg").write_bytes(b"content")
    made = list(trials.Workload("small", (file,), tmp_path).folder(1100).iterdir())
    assert len(made) == 1100 and max(path.stat().st_nlink for path in made) <= 1023
    assert {path.read_bytes() for path in made} == {b"content"}


def test_memory_counts_a_commands_children():
    child = "import time; kept = b'x' * 200_000_000; time.sleep(1)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', {child!r}])"
    finished = ours.run_command([sys.executable, "-S", "-c", parent], watch_memory=True)
    assert 200 < finished.peak_megabytes < 260


def test_the_ceiling_is_the_slope_of_the_main_process_time(tmp_path, monkeypatch):
    def run(command, _watch):
        count = len(list(Path(command[3]).iterdir()))
        times = {"cpu_seconds": 1 + count * 40e-6, "seconds": 2 + count / 500, "mean_batch": 30}
        return ours.Finished(json.dumps(times), 0)

    monkeypatch.setattr(host, "COUNTS", (2, 20))
    monkeypatch.setattr(ours, "run_command", run)
    (file := tmp_path / "a.jpg").touch()
    found = host.slopes(trials.Workload("small", (file,), tmp_path), [], free=True)
    figures = [found[name] for name in ("microseconds", "ceiling", "images_per_second")]
    assert figures == pytest.approx([40, 25_000, 500])


def test_each_output_is_timed_on_inputs_that_make_it(tmp_path, monkeypatch):
    written, infer = {}, ours.infer

    def noting(model, folder, output, settings, workers):
        infer(model, folder, output, settings, workers)
        written[" ".join(settings.flags())] = {path.suffix for path in output.rglob("*")}

    monkeypatch.setattr(ours, "infer", noting)
    files = tuple(trials.generated([(200, 150)], tmp_path))
    with api.load(backend="onnxruntime", device="cpu") as model:
        costs = host.output_costs(model, trials.Workload("small", files, tmp_path, (1,)), 0, 1)
    assert len(costs) == 8
    for option, suffix in {"--video": ".mp4", "--dicom-seg": ".dcm", "--isic": ".png"}.items():
        assert suffix in written[f"--no-masks {option}"] - written["--no-masks"]


def test_bench_writes_a_report_that_can_be_compared(tiny_data, tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "COUNTS", (20, 200))
    options = ("--model", tiny_bundle.folder, "--seconds=0.02", "--rounds=1", "-o", tmp_path)
    printed = trt_skin("bench", tiny_data.parent / "images", "--growth", *options)
    assert "p99" in printed and "The host's ceiling; no GPU figure" in printed
    report = json.loads((tmp_path / "report.json").read_text())
    small = report["workloads"]["small"]
    latency = small["latency_ms"]["predict(path)"]
    assert small["files"] == 48 and 0 < latency["p50"] <= latency["p90"] <= latency["p99"]
    assert {"1", "32"} <= set(report["model_by_batch"])
    assert report["memory"]["peak_megabytes"] > 30
    assert 1 <= report["host"][FREE]["mean_batch"] <= 32 and report["host"][LOADED]["ceiling"] > 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("<img") == page.count('src="data:image/svg') == 4
    assert "holds report.json" in trt_skin("bench", *options, status=2)

    small["images_per_second"]["trt-skin infer"] /= 2
    (tmp_path / "slow.json").write_text(json.dumps(report))
    printed = trt_skin("bench", "--compare", tmp_path / "slow.json", "--compare", tmp_path)
    assert printed.count("+100%") == 1
    assert "not a report" in trt_skin("bench", "--compare", tiny_data, status=2)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_the_first_rival_gives_our_answers(runtime, tiny_data, tiny_bundle, tmp_path):
    graph = lineup.same_networks(tiny_bundle)
    run = (
        lineup.in_onnxruntime(graph, 1)
        if runtime == "onnxruntime"
        else lineup.in_openvino(graph, 2)
    )
    script, folder = Script(run, 64, workers=2), tiny_data.parent / "images"
    with api.load(tiny_bundle.folder, device="cpu", precision="fp32") as model:
        agreed = lineup.agreement(model, script, sorted(folder.iterdir())[:10])
    assert agreed["same_label"] == 10 and agreed["mask_iou"] > 0.98  # OpenVINO may choose bf16

    script(folder, tmp_path)
    assert len(list(csv.reader((tmp_path / "results.csv").read_text().splitlines()))) == 90
    assert Image.open(tmp_path / "0_segmentation.png").size == (96, 72)


@pytest.mark.parametrize("stack", [networks.usual_stack, networks.papers_stack])
def test_an_untrained_rival_gives_a_mask_as_simple_as_a_real_one(stack):
    logits, probabilities = lineup.in_torch(stack())(np.zeros((1, 256, 256, 3), np.uint8))
    assert np.mean(logits > 0) == pytest.approx(np.pi * 0.3 / 4, abs=0.01)
    assert probabilities.shape == (1, 7)


@pytest.mark.skipif(not yolo.is_installed(), reason="Ultralytics is in no extra")
def test_yolo_outlines_a_lesion_in_each_image_with_its_telemetry_off(tmp_path):
    (tmp_path / "out").mkdir()
    files = tuple(trials.generated([(600, 450)] * 3, tmp_path))
    yolo.Yolo(2)(trials.Workload("small", files, tmp_path).folder(3), tmp_path / "out")
    masks = [np.asarray(Image.open(path)) for path in (tmp_path / "out").glob("*.png")]
    assert len(masks) == 3 and all(
        m.shape == (450, 600) and 0.05 < m.mean() / 255 < 0.9 for m in masks
    )
    assert not sys.modules["ultralytics.utils.events"].events.enabled
