"""The benchmark's bookkeeping. Its figures are not judged here."""

from itertools import count

import pytest

from tests.runtime.pictures import save
from trt_skin.errors import TrtSkinError
from trt_skin_benchmarks import scaling


def test_the_load_generator_counts_answers_that_are_not_its_images(tmp_path):
    flags = ["--backend=onnxruntime", "--device=cpu"]
    for number in range(60):
        save(tmp_path / f"in/{number:02}.png", 60 * (number % 3))
    *_, rows = scaling.run_infer(tmp_path / "in", 60, flags)
    rows[5] = {**rows[5], "status": "error"}
    assert scaling.run_server(rows, 3, 2, flags).wrong == 1


def test_a_run_that_dies_is_reported_and_not_waited_for():
    done, polls = count(), count()
    with pytest.raises(TrtSkinError, match="ended after 3 of 20"):
        scaling.follow(done.__next__, 20, lambda: next(polls) < 3)
