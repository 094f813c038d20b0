import csv
import json

import numpy as np
import pytest
from PIL import Image

import trt_skin as api
from tests.tiny import trt_skin
from trt_skin_benchmarks import targets, timing
from trt_skin_benchmarks.rivals import checks, lineup, networks
from trt_skin_benchmarks.rivals.script import Rival


def test_contenders_take_turns_and_a_slow_round_does_not_move_the_ratio():
    order = []

    def trial(name, figures):
        return lambda: order.append(name) or figures.pop(0)

    trials = {"a": trial("a", [4, 0.4, 4]), "b": trial("b", [2, 0.2, 0.1])}
    figures = timing.interleave(trials, 3)
    assert "".join(order) == "abbaab"
    assert timing.ratio(figures["a"], figures["b"]) == 2


def test_targets_are_judged_in_their_own_direction():
    report = {
        "workloads": {"small": {"speed_up": {targets.SAME: 1.9, targets.USUAL: 9}}},
        "start_up_seconds": {"--help": 0.1, "infer": 1.2},
    }
    verdicts = [(row["value"], row["met"]) for row in targets.judge(report)]
    assert verdicts == [(1.9, False), (9, True), (0.1, True), (1.2, False)]


def test_bench_writes_a_report_that_can_be_compared(tiny_data, tiny_bundle, tmp_path):
    options = ("--model", tiny_bundle.folder, "--seconds=0.02", "--rounds=1", "-o", tmp_path)
    assert "p99" in trt_skin("bench", tiny_data.parent / "images", *options)
    report = json.loads((tmp_path / "report.json").read_text())
    small = report["workloads"]["small"]
    latency = small["latency_ms"]["predict(path)"]
    assert small["files"] == 48 and 0 < latency["p50"] <= latency["p90"] <= latency["p99"]
    assert {"1", "32"} <= set(report["model_by_batch"])
    assert report["memory"]["peak_megabytes"] > 30
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == page.count('src="data:image/svg') == 4
    assert "holds a report" in trt_skin("bench", *options, status=2)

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
        else lineup.in_openvino(graph, "f32", 2, 1)
    )
    rival, folder = Rival(targets.SAME, runtime, "fp32", run, 64, 2, 1), tiny_data.parent / "images"
    with api.load(tiny_bundle.folder, device="cpu", precision="fp32") as model:
        agreed = checks.agreement(model, rival, sorted(folder.iterdir())[:10])
    assert agreed["same_label"] == 10 and agreed["mask_iou"] > 0.995

    rival.run(folder, tmp_path)
    assert len(list(csv.reader((tmp_path / "results.csv").read_text().splitlines()))) == 90
    assert Image.open(tmp_path / "0_segmentation.png").size == (96, 72)


@pytest.mark.parametrize("stack", [networks.usual_stack, networks.papers_stack])
def test_an_untrained_rival_gives_a_mask_as_simple_as_a_real_one(stack):
    logits, probabilities = lineup.in_torch(stack())(np.zeros((1, 256, 256, 3), np.uint8))
    assert np.mean(logits > 0) == pytest.approx(np.pi * 0.3 / 4, abs=0.01)
    assert probabilities.shape == (1, 7)
