"""Damaged headers give a picture or an `ImageError`, in little time and memory.

For a longer search, set TRT_SKIN_FUZZ to the number of files to try for each kind.
"""

import os
import random
import threading
import time
import tracemalloc
from collections import Counter
from contextlib import suppress

import pytest

from tests.runtime import test_coded_colours, test_dicom, test_misread
from tests.runtime.pictures import dicom_bytes, encoded, photo
from tests.runtime.test_video import write
from trt_skin import ImageError
from trt_skin.decode import plain_jpeg, read_frame
from trt_skin.decode.read import must_queue
from trt_skin.sources import Listing
from trt_skin.sources.stills import stills_of

pytestmark = pytest.mark.filterwarnings("ignore")

COUNT = int(os.environ.get("TRT_SKIN_FUZZ", 30))
SMALL = photo(32, 32)
EXTREMES = [b"\0", b"\1", b"\xff", b"\0" * 4, b"\xff" * 4, b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f"]


def same(*words):
    return [make() for way, make in test_misread.SAME.items() if any(w in way for w in words)]


SEEDS = {
    "jpg": lambda _: [test_misread.PROGRESSIVE, test_misread.RESTARTING, *same("JPEG's")],
    "png": lambda _: same("PNG", "cHRM", "cICP"),
    "tif": lambda _: same("TIFF", "thumbnail", "colour map"),
    "heic": lambda _: [test_misread.HEIC.read_bytes(), *same("nclx")],
    "avif": lambda _: [
        test_coded_colours.heif(photo(), codec, (12, 13), grid=grid)
        for codec in test_coded_colours.CODECS
        for grid in (False, True)
    ],
    "bmp": lambda _: same("BMP", "GIF", "2000", "PPM", "WEBP"),
    "dcm": lambda _: [
        dicom_bytes(make()) for way, make in test_dicom.WAYS.items() if "jpeg_ls" not in way
    ],
    "zip": lambda _: [
        bytes(test_misread.zipped(encoded(SMALL))),
        test_misread.tarred(encoded(SMALL), "é" * 60),
    ],
    "mp4": lambda folder: [
        write(folder / f"seed.{ending}", [SMALL] * 4).read_bytes()
        for ending in ("mp4", "mkv", "avi", "ts", "wmv")
    ],
}


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = int(chance.expovariate(1 / 250)) * chance.choice([1, 1, 1, -1]) % len(data)
        patch = chance.choice([*EXTREMES, chance.randbytes(1), chance.randbytes(2)])
        data[at : at + chance.choice([len(patch)] * 8 + [0, 9])] = patch
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.05 else data)


def read_all(path):
    for given in Listing(path).inputs():
        for still in stills_of(given, Counter(), threading.Event()):
            with suppress(ImageError):
                read_frame(still.load(), 16)
    with suppress(ImageError):
        plain_jpeg(path)
    must_queue(path.read_bytes(), 16)


@pytest.mark.parametrize("ending", SEEDS)
def test_a_damaged_file_costs_little(tmp_path, monkeypatch, ending):
    # A picture that is within the limit may rightly be costly, so the limit is lowered.
    monkeypatch.setattr("trt_skin.decode.picture.MAX_PIXELS", 1 << 20)
    seeds, chance, path = SEEDS[ending](tmp_path), random.Random(0), tmp_path / f"a.{ending}"
    for seed in seeds:  # which also pays for the imports
        path.write_bytes(seed)
        read_all(path)
    tracemalloc.start()
    try:
        for number in range(COUNT):
            path.write_bytes(mutated(chance.choice(seeds), chance))
            began = time.process_time()
            read_all(path)
            assert time.process_time() - began < 5, number
            assert tracemalloc.get_traced_memory()[1] < 100 << 20, number
    finally:
        tracemalloc.stop()


def test_a_false_count_in_heic_is_damage_and_not_a_lack_of_memory():
    data = bytearray(test_misread.HEIC.read_bytes())
    at = data.index(b"iloc") + 10
    data[at : at + 2] = b"\xff\xff"
    with pytest.raises(ImageError, match="damaged"):
        read_frame(data, 16)


def test_an_items_type_in_heic_that_is_not_text_does_not_crash_the_process():
    data = test_misread.HEIC.read_bytes().replace(b"Exif", b"Exi\xff", 1)
    with pytest.raises(ImageError, match="not text"):
        read_frame(data, 16)


def test_a_false_length_in_dicom_takes_no_memory(tmp_path):
    data = dicom_bytes(test_dicom.WAYS["profile"]())
    at = data.index(b"\x28\0\0\x20OB") + 8
    (path := tmp_path / "a.dcm").write_bytes(data[:at] + b"\xff\xff\xff\x7f" + data[at + 4 :])
    tracemalloc.start()
    read_all(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 << 20
