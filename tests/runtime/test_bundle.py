"""A damaged description of a bundle or an engine gives sound answers, or one line of advice.

For a longer search, set TRT_SKIN_FUZZ to the number of files to try.
"""

import copy
import json
import math
import os
import random
from contextlib import suppress
from dataclasses import asdict, replace

import pytest

from tests.runtime import fake
from tests.runtime.pictures import lesion
from tests.runtime.test_fuzz import COUNT, mutated
from trt_skin.backends.cuda.engine_file import EngineError, EngineFile, EngineInfo
from trt_skin.bundle import FORMAT_VERSION, Bundle, Thresholds
from trt_skin.errors import BundleError
from trt_skin.model import Model

FIELDS = {
    "format_version": FORMAT_VERSION,
    **asdict(
        replace(
            fake.METADATA,
            thresholds=Thresholds(0.002, 0.2, 0.3),
            class_names={"MEL": "Melanoma"},
            curve=[[0.8, 0.4], [0.9, 0.3], [0.95, 0.1]],
            int8_ranges={"tensor": [-1.0, 1.0]},
            hashes={"model.onnx": "0" * 64},
        )
    ),
}
ODD_VALUES = [
    *(None, True, 0, -1, 1, 0.5, 2**31, 10**400, 1e308, math.nan, math.inf),
    *("", "MEL", "malignant", "lcchiv", "a\nb", "\ud800", "\0", "../a", "a" * 5000),
    *([], [[]], ["MEL", "MEL"], [0.9, 0.1], {}, {"\ud800": "\n"}),
]


def places(value):
    """Each container within `value`, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def damaged(fields, chance):
    fields = copy.deepcopy(fields)
    if chance.random() < 0.2:
        return mutated(json.dumps(fields).encode(), chance)
    for _ in range(chance.choice([1, 1, 2, 3])):
        holder, key = chance.choice(list(places(fields)))
        if chance.random() < 0.15:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return json.dumps(fields).encode()


def use(bundle):
    metadata = bundle.metadata
    assert len(bundle.digest) == 64
    with suppress(BundleError):
        assert 0 <= bundle.at(sensitivity=0.9).threshold <= 1
    with Model(bundle, fake.FakeBackend(len(metadata.classes))) as model:
        result = model.predict(lesion(200))
    json.dumps(result.to_dict(), allow_nan=False, ensure_ascii=False).encode()
    assert all(metadata.full_name(name).encode() for name in metadata.classes)
    result.overlay(lesion())


def test_a_damaged_description_is_refused_in_one_line_or_works(tmp_path):
    chance = random.Random(0)
    for _ in range(10 * COUNT):
        (tmp_path / "model.json").write_bytes(damaged(FIELDS, chance))
        try:
            bundle = Bundle.open(tmp_path)
        except BundleError as error:
            assert str(error).isprintable() and len(str(error)) < 500
        else:
            use(bundle)


def test_an_engines_damaged_description_is_refused_in_one_line_or_is_usable(tmp_path):
    info = EngineInfo(
        "0" * 64, "fp16", [1, 8], ["sm_89"], "tensorrt", "11.4", "0.2.0", True, "RTX 4090",
        {"kernel": {"8": 0.1}},
    )  # fmt: skip
    path, beside, chance = tmp_path / "a.engine", tmp_path / "a.json", random.Random(0)
    EngineFile(path, info, b"plan").write()
    fields = json.loads(beside.read_text())
    for _ in range(10 * COUNT):
        beside.write_bytes(damaged(fields, chance))
        try:
            read = EngineFile.read(path).info
        except EngineError as error:
            assert str(error).isprintable() and len(str(error)) < 500
        else:
            assert read.batch_sizes and all(0 < size <= 256 for size in read.batch_sizes)
            names = [read.bundle, read.library, read.library_version, *read.architectures]
            assert all(len(name.encode().splitlines()) <= 1 for name in names)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"malignant": ["MEL", "MEL"]}, "twice"),  # which would count its probability twice
        ({"classes": ["\ud800", *FIELDS["classes"][1:]], "malignant": []}, "not text"),
        ({"classes": ["", *FIELDS["classes"][1:]], "malignant": []}, "empty"),
        ({"class_names": {"MEL": "\ud800"}}, "not text"),
        ({"curve": FIELDS["curve"][::-1]}, "order"),
        ({"feature_size": 10**11}, "out of range"),
        ({"int8_ranges": {"tensor": [0, math.nan]}}, "not finite"),
        ({"format_version": math.nan}, "int"),
        ({"network": {}}, "lacks 'classifier'"),
    ],
)
def test_what_would_give_wrong_answers_or_fail_later_is_refused(tmp_path, change, cause):
    (tmp_path / "model.json").write_text(json.dumps(FIELDS | change))
    with pytest.raises(BundleError, match=f"is damaged .*{cause}"):
        Bundle.open(tmp_path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no such pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "model.json")
    with pytest.raises(BundleError, match="not a file"):
        Bundle.open(tmp_path)
