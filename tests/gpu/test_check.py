"""`make gpu-check`: its driver, and its parts on the fake device."""

import json
import subprocess
import sys
from contextlib import closing, suppress
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import trt_skin
from trt_skin.backends.cuda import presence
from trt_skin_benchmarks.gpu import agreement, check, layers, speed
from trt_skin_benchmarks.gpu.job import Job
from trt_skin_benchmarks.gpu.parts import ROOT, Outcome, Part, bare_environment, render, run_part


@pytest.fixture
def measure(tiny_bundle, tmp_path):
    def run(command, *options, status=0):
        out = tmp_path / "result.json"
        arguments = [str(out), "--model", str(tiny_bundle.folder), *options]
        result = CliRunner().invoke(command, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(out.read_text())

    return run


@pytest.fixture
def small(monkeypatch):
    """The GPU's settings with a rehearsal's counts."""
    amount = Job.amount
    monkeypatch.setattr(
        Job, "amount", lambda job, gpu, cpu: cpu if isinstance(gpu, int) else amount(job, gpu, cpu)
    )


def test_a_bare_checkout_has_its_packages_and_entry_points(tmp_path):
    script = "import trt_skin_kernels; from importlib.metadata import distribution as d; "
    script += "print(d('trt-skin').entry_points['build'].value)"
    command = [sys.executable, "-S", "-c", script]  # with no site-packages
    output = subprocess.check_output(
        command, env=bare_environment(tmp_path), cwd=tmp_path, text=True
    )
    assert output == "trt_skin_export.engine.cli:build\n"


def test_the_limit_is_under_eight_minutes():
    assert check.LIMIT < 470


def test_a_part_that_fails_or_hangs_keeps_its_rows_and_stops_no_other(tmp_path):
    result = tmp_path / "result.json"
    write = f"open({str(result)!r}, 'w').write('{{\"rows\": [{{\"speed\": 1.5}}]}}'); "
    endings = {"hangs": "import time; time.sleep(60)", "fails": "1 / 0", "works": ""}
    parts = [
        Part(name, [sys.executable, "-S", "-c", write + end], 0, result)
        for name, end in endings.items()
    ]
    parts += [Part("absent", [str(tmp_path / "absent")], 0), Part("left", [], 0, skip="no tool")]
    outcomes = [run_part(part, 3, {}, tmp_path) for part in parts]
    assert [each.status for each in outcomes] == [
        "timed out",
        "failed",
        "passed",
        "failed",
        "skipped",
    ]
    text = render({}, outcomes)
    assert text.count("| speed |\n| --- |\n| 1.5 |") == 3
    assert "ZeroDivisionError" in text and "- left: no tool" in text


def test_a_part_that_hangs_is_ended_with_its_children(tmp_path):
    sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(60)"]
    script = (
        f"import subprocess; p = subprocess.Popen({sleeper}); print(p.pid, flush=True); p.wait()"
    )
    outcome = run_part(Part("hangs", [sys.executable, "-S", "-c", script], 0), 3, {}, tmp_path)
    assert outcome.status == "timed out"
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(outcome.log))
        assert psutil.wait_procs([child], 3)[0] or child.status() == psutil.STATUS_ZOMBIE


def test_with_no_gpu_the_check_reports_each_skip_and_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    text = (tmp_path / "out/gpu-check/report.md").read_text("utf-8")
    assert "| doctor | passed |" in text
    assert text.count("there is no NVIDIA GPU") == len(check.SECONDS) - 1


@pytest.fixture
def driven(monkeypatch, tmp_path):
    """Runs the driver with no part's command, and gives each part's time limit or skip."""

    def run(*arguments, missing=(), build_seconds=0):
        found, now = {}, [0]

        def pretend(part, limit, *_):
            found[part.name] = part.skip or limit
            now[0] += build_seconds * (part.name == "engine")
            return Outcome(part.name, "skipped" if part.skip else "passed")

        monkeypatch.setattr(check, "run_part", pretend)
        monkeypatch.setattr(check, "find_spec", lambda name: name not in missing)
        monkeypatch.setattr(check, "time", Mock(monotonic=lambda: now[0]))
        assert check.main([str(tmp_path), "--rehearse", *arguments]) == 0
        return found

    return run


def test_the_engine_and_the_files_come_first_and_building_takes_no_others_time(driven):
    limits = driven(build_seconds=900)
    assert list(limits)[:2] == ["engine", "files"]
    assert limits["files"] == pytest.approx(check.SECONDS["files"])


def test_what_needs_pytest_or_torch_is_skipped_without_them(driven):
    found = driven(missing=["pytest", "torch"])
    assert (found["tests"], found["farm"]) == ("it needs pytest, torch", "it needs torch")
    assert all(found[name] > 0 for name in ("engine", "files", "agreement", "model", "doctor"))


def test_the_shipped_model_can_be_named(driven):
    assert driven("--model", "shipped")["engine"] > 0


@pytest.mark.parametrize("command", [agreement.main, layers.main])
def test_a_rehearsal_skips_what_needs_timm(command, tmp_path, monkeypatch):
    installed, out = presence.installed, tmp_path / "result.json"
    monkeypatch.setattr(presence, "installed", lambda name: name != "timm" and installed(name))
    assert CliRunner().invoke(command, [str(out), "--rehearse"]).exit_code == 0
    found = json.loads(out.read_text())
    assert not found["rows"] and found["skipped"][-1].endswith("it needs timm")


def test_a_package_that_every_part_needs_is_named(driven, capsys):
    with pytest.raises(SystemExit):
        driven(missing=["cv2"])
    assert "pip install opencv-python-headless" in capsys.readouterr().err


@pytest.mark.parametrize("command", [speed.engine, speed.files, speed.model])
def test_without_torch_the_engine_is_still_timed(command, fake, small, measure, monkeypatch):
    fake.add_tensorrt()
    fake.add_codec()
    installed = presence.installed
    monkeypatch.setattr(presence, "installed", lambda name: name != "torch" and installed(name))
    monkeypatch.setattr(speed, "plain_torch", None)
    rows = measure(command)["rows"]
    assert "tensorrt on cuda:0" in rows[0]["what"]


def test_agreement_counts_masks_labels_and_nan(tiny_bundle, frames):
    with closing(trt_skin.load(tiny_bundle.folder, backend="onnxruntime", device="cpu")) as loaded:
        first, second = ([loaded.predict(frame) for frame in frames[:4]] for _ in range(2))
    assert agreement.compare(first, second)["target_met"]
    assert agreement.compare(first[::-1], second)["mean_IoU"] < agreement.LEAST_IOU
    first[0].label = "other"
    first[1].raw.features[0] = np.nan
    row = agreement.compare(first, second)
    assert (row["same_label"], row["NaN_or_error"], row["target_met"]) == (0.75, 1, False)


def test_agreement_tries_each_back_end_though_one_fails(tiny_bundle, fake, small, measure):
    fake.add_tensorrt().spoil = lambda outputs, _: outputs[0].fill(1)
    fake.add_torch()
    fake.add_codec()
    rows = measure(agreement.main, status=1)["rows"]
    assert [(row["what"], "error" in row) for row in rows] == [
        ("tensorrt, fp16", True),
        ("torch, fp16", False),
        ("tensorrt, fp16, decoding on the GPU", True),
        ("torch, fp32", False),
    ]
    assert rows[-1]["target_met"]


def test_files_are_timed_with_both_decoders_against_a_plain_engine(
    tiny_bundle, fake, small, measure
):
    fake.add_tensorrt()
    fake.add_codec()
    *ours, masked, bare = measure(speed.files)["rows"]
    assert len(ours) == 4 and masked["what"] == "a plain engine in an OpenCV loop"
    for row in ours:
        rival = masked if row["masks"] else bare
        assert row["times_rival"] == row["files_per_second"] / rival["files_per_second"]
        assert row["target_met"] == (row["times_rival"] >= 2)


def test_the_engines_layers_are_averaged(tiny_bundle, fake, tmp_path):
    fake.add_tensorrt()
    times = layers.engine_layers(Job(tmp_path, tiny_bundle, None, False, tmp_path), 8)
    assert times == {"segmenter/conv": 250, "backbone/conv": 250, "the whole model": 500}


def test_a_rehearsal_times_the_model_and_claims_no_target(measure):
    *ours, eager = measure(speed.model, "--rehearse")["rows"]
    assert ours[0]["times_eager"]["latency"] == eager["latency_ms"] / ours[0]["latency_ms"]
    assert not any(row["target_met"] for row in ours)


def test_a_rehearsal_profiles_each_kind_of_block(measure):
    names = " ".join(row["layer"] for row in measure(layers.main, "--rehearse")["rows"])
    assert all(kind in names for kind in ("SCFCConv", "FSFConv", "FARM", "backbone", "Head"))
