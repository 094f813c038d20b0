import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.tiny import TINY_CLASSIFIER, TINY_SEGMENTER, trt_skin
from trt_skin_training.checkpoint import LAST, Checkpoint
from trt_skin_training.configs import ClassifierConfig, Schedule
from trt_skin_training.data.dataset import load_dataset
from trt_skin_training.data.mixes import Mixes, balanced, draw_epoch
from trt_skin_training.networks.backbone import Guess, make_backbone
from trt_skin_training.networks.pipeline import load_pipeline
from trt_skin_training.networks.pretrained import Normalize
from trt_skin_training.train import batches
from trt_skin_training.train.classifier import ClassifierTask
from trt_skin_training.train.distillation import DistillationTask
from trt_skin_training.train.loop import Trainer
from trt_skin_training.train.segmenter import SegmenterTask
from trt_skin_training.train.teachers import Outliner, Teachers

OPTIONS = {"segmenter": TINY_SEGMENTER, "classifier": TINY_CLASSIFIER}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_both_networks_learn_and_keep_their_best_epoch(tiny_runs):
    assert metrics(tiny_runs / "segmenter")[-1]["score"] > 0.85
    assert metrics(tiny_runs / "classifier")[-1]["mean_auc"] > 0.95
    for kind in OPTIONS:
        kept = Checkpoint.read(tiny_runs / kind, kind).history[-1]
        assert kept == max(metrics(tiny_runs / kind), key=lambda entry: entry["score"])


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_run_stopped_within_an_epoch_resumes_to_the_same_weights(kind, tiny_data, tmp_path):
    command = ("train", kind, tiny_data, *OPTIONS[kind], "--epochs=3", "-o")
    trt_skin(*command, tmp_path / "whole")
    step = Trainer._step

    def stop_in_epoch_two(self, number, *batch):
        if number == self.steps + 2:
            raise KeyboardInterrupt
        return step(self, number, *batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_step", stop_in_epoch_two)
        trt_skin(*command, tmp_path / "broken", status=130)
    assert len(metrics(tmp_path / "broken")) == 1
    trt_skin(*command, tmp_path / "broken", "--resume")

    whole, broken = (Checkpoint.read(tmp_path / run / LAST, kind) for run in ("whole", "broken"))
    torch.testing.assert_close(broken.tensors, whole.tensors, rtol=0, atol=0)
    assert [entry["epoch"] for entry in metrics(tmp_path / "broken")] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:This (process|DataLoader)")
def test_helper_processes_make_the_same_batches(tiny_data, monkeypatch):
    backbone = make_backbone(ClassifierConfig("test_resnet", 64, 48))
    task = ClassifierTask(backbone, [load_dataset(tiny_data)])
    run = batches.Batches(task.batch, task.weights, Schedule(2, 8, 1e-3))
    alone = list(run.on(torch.device("cpu"), 0))
    monkeypatch.setattr(batches, "helpers_for", lambda _: 2)
    helped = list(run.on(torch.device("cpu"), 1))
    torch.testing.assert_close(helped, alone[run.per_epoch :], rtol=0, atol=0)


def test_a_run_changes_its_length_only_when_told_to(tiny_data, tmp_path):
    options = [option for option in TINY_CLASSIFIER if not option.startswith("--epochs")]
    command = ("train", "classifier", tiny_data, *options, "-o", tmp_path, "--resume")
    trt_skin(*command, "--epochs=1")
    assert "another schedule" in trt_skin(*command, status=2)
    trt_skin(*command, "--epochs=2")
    assert [entry["epoch"] for entry in metrics(tmp_path)] == [1, 2]


def test_an_earlier_run_is_neither_overwritten_nor_mixed_with_another(tiny_data, tiny_runs):
    command = ("train", "segmenter", tiny_data, *TINY_SEGMENTER, "-o", tiny_runs / "segmenter")
    assert "already holds a run" in trt_skin(*command, status=2)
    assert "another schedule" in trt_skin(*command, "--resume", "--seed=1", status=2)


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--device=cuda:99", "no device 'cuda:99'"), ("--backbone=nothing", "no network 'nothing'")],
)
def test_a_wrong_option_is_named(option, cause, tiny_data, tmp_path):
    command = ("train", "classifier", tiny_data, *TINY_CLASSIFIER, option, "-o", tmp_path)
    assert cause in trt_skin(*command, status=2)


@pytest.mark.parametrize(("kind", "figure"), [("segmenter", "score"), ("classifier", "mean_auc")])
def test_fine_tuning_starts_from_a_bundles_weights(kind, figure, tiny_data, tiny_bundle, tmp_path):
    options = ("--init", tiny_bundle.folder, "--epochs=2", "--batch-size=8", "--learning-rate=3e-3")
    trt_skin("train", kind, tiny_data, *options, "--device=cpu", "-o", tmp_path)
    assert metrics(tmp_path)[-1][figure] > 0.85


def test_an_epoch_draws_each_sample_its_share_of_times():
    weights = balanced(["a"] * 2 + ["b"] * 6, 1.0)
    drawn = draw_epoch(weights, 24, np.random.default_rng(0))
    assert np.bincount(drawn).tolist() == [6, 6, 2, 2, 2, 2, 2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", OPTIONS)
def test_training_on_a_gpu_learns_and_resumes(kind, tiny_data, tmp_path):
    command = ("train", kind, tiny_data, *OPTIONS[kind], "--device=cuda:0", "-o", tmp_path)
    trt_skin(*command)
    trt_skin(*command, "--resume")
    assert metrics(tmp_path)[-1]["loss"] < 0.7 * metrics(tmp_path)[0]["loss"]


def test_consistency_pairs_each_crop_with_its_resaved_copy_and_penalises_their_gap(tiny_data):
    backbone = make_backbone(ClassifierConfig("test_resnet", 64, 48))
    task = ClassifierTask(backbone, [load_dataset(tiny_data)], consistency=5)
    crops, *targets = task.prepared(*task.batch(np.arange(8), np.random.default_rng(0), 1.0))
    copies, originals = crops.chunk(2)
    assert torch.equal(*targets[0].chunk(2))
    assert (
        0 < (copies - originals).abs().mean() < 0.3 * (copies - originals.roll(1, 0)).abs().mean()
    )

    features = torch.randn(8, 20, generator=torch.Generator().manual_seed(0)).repeat(2, 1)
    outputs = Guess(torch.zeros(1, 16, 3), features)
    alike = task.loss(outputs, *targets)
    features[8:] *= -1
    assert task.loss(outputs, *targets) > alike + 5


def test_a_teacher_sees_the_students_view_without_its_damage(tiny_data, tiny_runs):
    backbone = make_backbone(ClassifierConfig("test_resnet", 64, 48))
    teachers = Teachers([tiny_runs / "classifier"], torch.device("cpu"))
    task = DistillationTask(backbone, [load_dataset(tiny_data)], teachers, same_views=1)
    seen, clean = task.batch(np.arange(16), np.random.default_rng(0), 0.1)[0].float().chunk(2)
    assert 0 < (seen - clean).abs().mean() < 0.2 * (seen - clean.roll(1, 0)).abs().mean()


@pytest.mark.parametrize("shared", [0.3, 1])
def test_a_student_learns_from_its_teacher_on_stored_and_on_shared_views(
    tiny_data, tiny_runs, tmp_path, shared
):
    teacher = ("--teacher", tiny_runs / "classifier", f"--same-views={shared}", "--crop-size=32")
    trt_skin("train", "classifier", tiny_data, *TINY_CLASSIFIER, *teacher, "-o", tmp_path)
    assert metrics(tmp_path)[-1]["mean_auc"] > 0.95
    saved = Checkpoint.read(tmp_path, "classifier")
    assert saved.recipe["teachers"][0]["config"]["crop_size"] == 48
    make_backbone(saved.config).load_state_dict(saved.weights)


def test_an_outliner_draws_the_masks_that_train_lacks(tiny_data, tiny_bundle):
    dataset = load_dataset(tiny_data)
    samples = [replace(s, mask=None) if s.split == "train" else s for s in dataset.samples]
    network = load_pipeline(tiny_bundle).segmenter
    outliner = Outliner(tiny_bundle, torch.device("cpu"))
    drawn = SegmenterTask(network, [replace(dataset, samples=samples)], outliner).train.masks
    true = SegmenterTask(network, [dataset]).train.masks
    assert np.mean((drawn > 127) == (true > 127)) > 0.95


def test_each_sets_offsets_turn_the_assumed_mix_into_its_own():
    sets, labels = np.array([*"aaaabbbb"]), np.array([0, 0, 0, 1, 1, 1, 1, 1])
    mixes, assumed = Mixes(sets, labels, np.ones(8), 2), np.array([0.5, 0.5])
    own = assumed * np.exp(mixes.offsets(["a", "b", "unseen"], assumed))
    np.testing.assert_allclose(own[:, 0], [0.69375, 0.05625, 0.375])


def test_a_checkpoint_from_before_a_setting_existed_resumes(tiny_data, tiny_runs, tmp_path):
    run = shutil.copytree(tiny_runs / "classifier", tmp_path / "run")
    saved = Checkpoint.read(run / LAST, "classifier")
    saved.recipe["config"] = {"backbone": "test_resnet", "frame_size": 64, "crop_size": 48}
    saved.write(run / LAST)
    trt_skin(
        "train", "classifier", tiny_data, *TINY_CLASSIFIER, "--epochs=11", "--resume", "-o", run
    )
    assert len(metrics(run)) == 11


def test_flips_balance_train_alone_and_each_backbone_has_its_own_loss(khan_runs):
    saved = Checkpoint.read(khan_runs / "classifier", "classifier")
    task = ClassifierTask(make_backbone(saved.config), [load_dataset(khan_runs / "data")])
    assert task.targets.sum(0).tolist() == [18, 18, 18]
    assert {sample.view for sample in task.val.samples} == {0}

    crops, *targets = task.prepared(*task.batch(np.arange(8), np.random.default_rng(0), 1.0))
    first, second = (next(part.parameters()) for part in task.model.eval()[0].parts)
    (before,) = torch.autograd.grad(task.loss(task.model(crops), *targets), first)
    second.data += 1
    (after,) = torch.autograd.grad(task.loss(task.model(crops), *targets), first)
    assert before.any() and torch.equal(before, after)


def test_a_network_that_could_never_be_exported_is_refused_at_once(
    tiny_data, tmp_path, monkeypatch
):
    command = ("train", "classifier", tiny_data, *TINY_CLASSIFIER, "-o", tmp_path)
    assert "crops of 48" in trt_skin(*command, "--backbone=inception_v3", status=2)
    monkeypatch.setattr(Normalize, "forward", lambda _, x: x if x.sum() > 0 else -x)
    assert "cannot be exported" in trt_skin(*command, "--crop-size=40", status=2)
    assert list(tmp_path.iterdir()) == []


def test_a_run_resumes_in_its_own_shape_whatever_the_preset_is_now(tiny_data, tiny_runs, tmp_path):
    run = shutil.copytree(tiny_runs / "classifier", tmp_path / "run")
    options = [option for option in TINY_CLASSIFIER if not option.startswith("--crop-size")]
    trt_skin("train", "classifier", tiny_data, *options, "--epochs=11", "--resume", "-o", run)
    assert Checkpoint.read(run / LAST, "classifier").config.crop_size == 48
    assert len(metrics(run)) == 11


def test_a_papers_recipe_brings_its_schedule(tiny_data, khan_bundle, tmp_path):
    def schedule(name, *options):
        trt_skin("train", "segmenter", tiny_data, *options, "--epochs=1", "-o", tmp_path / name)
        saved = Checkpoint.read(tmp_path / name, "segmenter").recipe["schedule"]
        return saved["batch_size"], saved["learning_rate"]

    paper = ("--preset=paper", "--paper-recipe", "--frame-size=32", "--size=32")
    assert schedule("paper", *paper) == (8, 1e-4)
    assert schedule("khan", "--init", khan_bundle.folder) == (28, 1e-3 / 5)
