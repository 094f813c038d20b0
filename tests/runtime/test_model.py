import gc
import io
import itertools
import random
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trt_skin
from tests.runtime.fake import FakeBackend, write_bundle
from tests.runtime.pictures import SKIN, encoded, iou, lesion, save, true_mask, wait_until
from tests.tiny import trt_skin as run_command
from trt_skin.model import Model
from trt_skin.server.batcher import RequestBatcher
from trt_skin.sources.inputs import LazyContent
from trt_skin.streaming import Pipeline, Stages
from trt_skin.synthetic import draw

SHAPES = [(1, 1), (3, 1), (2, 4)]  # concurrency and batch size: as on CPUs, and as on a GPU


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("trt-skin")]


def test_every_kind_of_input_gives_the_same_answer(model, tmp_path):
    pixels, path = lesion(200), save(tmp_path / "a.png", 200)
    for source in (
        path,
        str(path),
        encoded(pixels),
        pixels,
        Image.open(path),
        io.BytesIO(encoded(pixels)),
    ):
        result = model.predict(source)
        assert (result.status, result.label, result.width, result.height) == ("ok", "MEL", 160, 120)
        assert list(result.probabilities) == model.bundle.metadata.classes
        assert result.probabilities["MEL"] == pytest.approx(200 / 255)
        assert result.features.tolist() == [200, 50, 40]
        assert iou(result.mask, true_mask(pixels)) > 0.95


def test_the_label_is_weighted_and_the_probabilities_are_not(tmp_path):
    bundle = write_bundle(tmp_path, label_weights=[1, 1, 1, 1, 1, 1, 500])
    result = Model(bundle, FakeBackend()).predict(lesion(200))
    scores = result.probabilities
    assert result.label == "VASC" and max(scores, key=scores.get) == "MEL"
    assert result.malignant == pytest.approx(scores["MEL"] + scores["BCC"] + scores["AKIEC"])


def test_bare_skin_has_an_empty_mask_and_no_scores(model):
    result = model.predict(np.full((50, 70, 3), SKIN, np.uint8))
    assert (result.status, result.label, result.probabilities) == ("no_lesion", None, {})
    assert result.mask.shape == (50, 70) and not result.mask.any()
    assert result.measures is None and result.malignant is None


def test_an_unfamiliar_image_keeps_its_mask_and_scores(model):
    result = model.predict(lesion(blue=250))
    assert result.status == "unfamiliar" and result.label and result.mask.any()


def test_an_output_that_is_not_a_number_is_an_error(fake_bundle):
    class Overflowing(FakeBackend):
        def run(self, frames):
            outputs = super().run(frames)
            return outputs._replace(probabilities=outputs.probabilities * np.nan)

    (result,) = Model(fake_bundle, Overflowing()).stream(lesion())
    assert (result.status, result.label, result.mask) == ("error", None, None)
    bare = np.full((50, 70, 3), SKIN, np.uint8)  # which needs no scores
    assert Model(fake_bundle, Overflowing()).predict(bare).status == "no_lesion"


def test_predict_raises_where_stream_gives_an_error_result(model):
    with pytest.raises(trt_skin.ImageError, match=r"absent\.jpg.*No such file"):
        model.predict("absent.jpg")
    assert [result.status for result in model.stream(["absent.jpg", lesion()])] == ["error", "ok"]
    with pytest.raises(trt_skin.TrtSkinError, match="no such file or folder"):
        model.stream("absent/")


def test_a_batch_array_is_streamed_and_one_image_is_not_split(model):
    batch = np.stack([lesion(1), lesion(2)])
    assert [result.features[0] for result in model.stream(batch)] == [1, 2]
    assert [result.features[2] for result in model.stream(batch[0], bgr=True)] == [1]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("concurrency", "batch_size"), SHAPES)
def test_results_are_complete_in_order_and_their_own(fake_bundle, concurrency, batch_size, seed):
    chance = random.Random(seed)

    class Erratic(FakeBackend):
        def run(self, frames):
            time.sleep(chance.choice([0, 0, 0, 0.003]))
            return super().run(frames)

    reds = [chance.choice([None, red, red]) for red in range(chance.randrange(120))]
    images = [b"damaged" if red is None else lesion(red) for red in reds]
    model = Model(fake_bundle, Erratic(concurrency=concurrency, batch_size=batch_size))
    results = list(model.stream(images if seed % 2 else iter(images)))
    assert [None if result.error else result.features[0] for result in results] == reds
    assert max(model.backend.batches, default=0) <= batch_size


@pytest.mark.parametrize("stage", ["source", "prepare", "run", "finish"])
@pytest.mark.parametrize("pace", ["ready", "waiting", "live"])
@pytest.mark.parametrize(("concurrency", "batch_size"), SHAPES)
def test_a_failure_in_any_stage_is_raised_and_ends_every_thread(
    concurrency, batch_size, pace, stage
):
    def step(name):
        def apply(number):
            if name == stage and number == 70:
                raise ZeroDivisionError
            return number

        return apply

    stages = Stages(step("prepare"), lambda batch: list(map(step("run"), batch)), step("finish"))
    items = map(step("source"), itertools.count())
    seen = []
    with pytest.raises(ZeroDivisionError):
        pipeline = Pipeline(
            items, stages, concurrency=concurrency, batch_size=batch_size, pace=pace
        )
        seen.extend(itertools.chain.from_iterable(pipeline.chunks()))
    assert seen == list(range(len(seen))) and 70 - batch_size < len(seen) <= 70
    assert not threads()


@pytest.mark.parametrize(("concurrency", "batch_size"), SHAPES)
def test_an_endless_stream_is_lazy_and_ends_when_abandoned(fake_bundle, concurrency, batch_size):
    counter, pixels = itertools.count(), lesion()
    model = Model(fake_bundle, FakeBackend(concurrency=concurrency, batch_size=batch_size))
    results = model.stream(pixels for _ in counter)
    assert not threads()
    next(results)
    time.sleep(0.2)
    assert next(counter) < 100
    del results
    gc.collect()
    assert not threads()


@pytest.mark.parametrize(("concurrency", "batch_size"), SHAPES)
def test_a_result_does_not_wait_for_the_next_image(fake_bundle, concurrency, batch_size):
    answered = threading.Semaphore(0)

    def conversation():
        for red in range(40):
            yield lesion(red)
            assert answered.acquire(timeout=20)

    model = Model(fake_bundle, FakeBackend(concurrency=concurrency, batch_size=batch_size))
    for red, result in enumerate(model.stream(conversation())):
        assert result.features[0] == red
        answered.release()


def test_a_busy_device_gets_full_batches(fake_bundle):
    model = Model(fake_bundle, FakeBackend(concurrency=1, batch_size=4, delay=0.03))
    assert len(list(model.stream([lesion()] * 24))) == 24
    assert max(model.backend.batches) == 4


def test_a_list_fills_the_batches_of_an_idle_device(fake_bundle, monkeypatch):
    monkeypatch.setattr("trt_skin.streaming._FILLING", 20)
    model = Model(fake_bundle, FakeBackend(batch_size=8))
    assert len(list(model.stream([lesion()] * 20))) == 20
    assert sorted(model.backend.batches) == [4, 8, 8]


@pytest.mark.parametrize(("concurrency", "batch_size"), SHAPES)
def test_a_slow_upload_holds_up_no_other(fake_bundle, concurrency, batch_size):
    release, pixels = threading.Event(), lesion()
    model = Model(fake_bundle, FakeBackend(concurrency=concurrency, batch_size=batch_size))
    with closing(RequestBatcher(model, lambda size: None)) as batcher:
        try:
            slow = batcher.submit(LazyContent(lambda: release.wait() and pixels), repr)
            for _ in range(200):
                assert batcher.submit(pixels, lambda result: result.status).result(20) == "ok"
            assert not slow.done()
        finally:
            release.set()
    assert slow.done()


def test_a_blocked_source_does_not_hold_up_closing(model):
    release = threading.Event()

    def stalled():
        yield lesion()
        release.wait()

    results = model.stream(stalled())
    next(results)
    results.close()
    assert len(threads()) <= 1
    release.set()
    wait_until(lambda: not threads())


def test_a_generator_may_reuse_its_buffer(fake_bundle):
    def camera():
        buffer = lesion()
        for red in range(60):
            buffer[:] = lesion(red)
            yield buffer

    results = Model(fake_bundle, FakeBackend(concurrency=4)).stream(camera())
    assert [result.features[0] for result in results] == list(range(60))


def test_one_model_serves_several_threads(model):
    def use(red):
        results = [model.predict(lesion(red)), *model.stream([lesion(red)] * 3)]
        return {result.features[0] for result in results}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(24))) == [{red} for red in range(24)]


def test_closing_the_model_ends_its_streams_aloud(model):
    results = model.stream(itertools.repeat(lesion()))
    next(results)
    model.close()
    assert not threads()
    for use in (lambda: next(results), lambda: model.predict(lesion())):
        with pytest.raises(trt_skin.TrtSkinError, match="closed"):
            use()


def test_the_back_end_may_take_gpu_arrays_and_plain_jpegs(fake_bundle):
    class OnDevice(FakeBackend):
        def frame_from_device(self, array):
            return lesion(1, 112, 112), 30, 20

        def decode_jpegs(self, files):
            lists.append(len(files))
            return [None if data == declined else (lesion(2, 112, 112), 50, 40) for data in files]

    class GpuArray:
        __cuda_array_interface__ = None

    lists, declined = [], encoded(lesion(100, 99), "JPEG", quality=100)
    sources = [GpuArray(), encoded(lesion(), "JPEG"), encoded(lesion(3)), declined]
    model = Model(fake_bundle, OnDevice(batch_size=4), device_decode=True)
    results = list(model.stream(sources, workers=2))
    assert [result.width for result in results] == [30, 50, 160, 99] and lists == [2]
    assert [result.features[0] for result in results] == pytest.approx([1, 2, 3, 100], rel=0.02)
    assert "GPU memory" in next(Model(fake_bundle, FakeBackend()).stream(GpuArray())).error


@pytest.mark.parametrize(
    ("content", "cause"), [('{"format_version": 99}', "format 99"), ('{"form', "damaged")]
)
def test_a_bad_bundle_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "model.json").write_text(content)
    with pytest.raises(trt_skin.TrtSkinError, match=f"{tmp_path.name}.*{cause}"):
        trt_skin.load(tmp_path)


def test_the_shipped_model_outlines_the_samples():
    samples = [draw(seed, 600, 450) for seed in range(3)]
    with trt_skin.load(backend="onnxruntime") as model:
        results = list(model.stream([pixels for pixels, _ in samples]))
    for result, (_, mask) in zip(results, samples, strict=True):
        assert iou(result.mask, mask) > 0.7
        assert sum(result.probabilities.values()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_script_that_drops_a_stream_exits_cleanly_and_loads_no_torch(workers):
    script = (
        "import itertools, sys, trt_skin\n"
        "assert 'numpy' not in sys.modules\n"
        "from trt_skin.synthetic import draw\n"
        "model = trt_skin.load(backend='onnxruntime')\n"
        f"results = model.stream(itertools.repeat(draw(0, 99, 99)[0]), workers={workers})\n"
        "print(next(results).width, 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=99
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "99 False\n", "")


def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/python-api.md").read_text()
    monkeypatch.chdir(tmp_path)
    run_command("samples", "samples", "--count", 3)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert "(450, 600)" in capsys.readouterr().out and min(names["diameters"]) > 100
