"""nvImageCodec on the fake driver: its own CPU decoder, with the pixels arriving late."""

from types import SimpleNamespace

import numpy as np

from tests.gpu.fake.driver import require
from tests.gpu.fake.spec import Strict

_CPU_ONLY = -99999


class Image:
    """Owns its memory, as the real one does."""

    def __init__(self, driver, shape, stream):
        self._driver = driver
        self.address = driver.allocate(int(np.prod(shape)), driver.context())
        interface = {"version": 3, "shape": shape, "typestr": "|u1", "strides": None}
        self.__cuda_array_interface__ = interface | {
            "data": (self.address, False),
            "stream": stream,
        }

    def __del__(self):
        del self._driver.blocks[self.address]


class Decoder(Strict):
    def __init__(self, real, driver, **arguments):
        require(arguments["device_id"] == driver.ordinal(), "a decoder for another GPU")
        kinds = [backend.backend_kind for backend in arguments["backends"]]
        require(real.BackendKind.CPU_ONLY not in kinds, "a decoder that may use the CPU")
        in_full = "nvjpeg_cuda_decoder:hybrid_huffman_threshold=0" in arguments["options"].split()
        require(in_full, "small images would be entropy-decoded on the CPU")
        on_cpu = {"device_id": _CPU_ONLY, "backends": [real.Backend(real.BackendKind.CPU_ONLY)]}
        self._driver, self._decoder = driver, real.Decoder(**arguments | on_cpu)

    def decode(self, srcs, *, params=None, cuda_stream=0):
        self._driver.calls["decode"] += 1
        return [self._late(each, cuda_stream) for each in self._decoder.decode(srcs, params=params)]

    def _late(self, decoded, cuda_stream):
        if decoded is None:
            return None
        pixels, driver = np.array(decoded), self._driver
        address = (image := Image(driver, pixels.shape, cuda_stream)).address
        driver.enqueue(
            cuda_stream, lambda: np.copyto(driver.memory(address, pixels.size), pixels.reshape(-1))
        )
        return image


def module(real, driver):
    return SimpleNamespace(
        **vars(real) | {"Decoder": lambda **arguments: Decoder(real, driver, **arguments)}
    )
