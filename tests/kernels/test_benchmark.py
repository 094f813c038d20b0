"""The kernel's benchmark, rehearsed on the CPU."""

import json
from contextlib import contextmanager
from unittest.mock import create_autospec

import pytest
import torch
from click.testing import CliRunner

from trt_skin_benchmarks import farm


def rehearse(tmp_path):
    out = tmp_path / "new" / "farm.json"
    result = CliRunner().invoke(farm.main, [str(out), "--rehearse", "--shape", "3", "14"])
    assert result.exit_code == 0, result.exception
    return json.loads(out.read_text())["rows"]


@pytest.fixture
def quick_compile(monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend="eager", **options))


def test_a_rehearsal_fills_every_row_and_claims_no_target(tmp_path, quick_compile):
    *small, filling = rows = rehearse(tmp_path)
    assert [row["shape"][0] for row in small] == [1, 8, 64]
    for row in small:
        assert row["times_compiled"] == row["compiled_us"]["median"] / row["ours_us"]["median"]
    assert filling["share_of_floor"] == filling["floor_us"] / filling["ours_us"]["median"]
    for row in rows:
        assert row["error"] < 1e-5
        assert not row["fused_kernel"]
        assert "targets_met" not in row


def test_a_failing_compiler_costs_only_its_own_figures(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("no Triton")

    monkeypatch.setattr(torch, "compile", fail)
    monkeypatch.setattr(farm, "uses_kernel", lambda *inputs: True)
    first, *_, filling = rehearse(tmp_path)
    assert first["compile_error"] == "no Triton"
    assert first["targets_met"] == {"times_eager": first["times_eager"] >= 3}
    assert filling["targets_met"] == {"share_of_floor": filling["share_of_floor"] >= 0.7}


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    assert farm.Rates(bytes_per_us=10, operations_per_us=1e9).floor_us(2, 16, 2) == 512
    assert farm.Rates(bytes_per_us=1e9, operations_per_us=6).floor_us(2, 16, 2) == 8192


def test_a_gpu_is_timed_by_replays_of_a_warmed_up_graph(monkeypatch):
    steps = []

    @contextmanager
    def capture(graph):
        steps.append("capture")
        yield

    graph, event = (create_autospec(kind) for kind in (torch.cuda.CUDAGraph, torch.cuda.Event))
    event.return_value.elapsed_time.return_value = 3.0  # milliseconds
    for name, stand_in in {"CUDAGraph": graph, "Event": event, "graph": capture}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    timing = farm.time_calls(lambda: steps.append("call"), torch.device("cuda"), calls=2)
    assert steps == ["call", "call", "capture", "call", "call"]
    assert graph.return_value.replay.call_count >= farm.SAMPLES
    assert timing.median == 1500


def test_without_a_gpu_it_refuses_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(farm.main, [str(tmp_path / "farm.json")])
    assert result.exit_code == 2
    assert "needs an NVIDIA GPU" in result.output
    assert not list(tmp_path.iterdir())
