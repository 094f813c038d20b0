"""The command on a fake back end that batches, and that files in the working folder steer."""

import os
import time

import trt_skin.model
from tests.runtime.fake import FakeBackend
from trt_skin.cli.main import main


class GatedBackend(FakeBackend):
    def run(self, frames):
        while os.path.exists("hold"):
            time.sleep(0.01)
        if os.path.exists("fail"):
            raise RuntimeError("the device fell over")
        return super().run(frames)


if __name__ == "__main__":
    trt_skin.model.open_backend = lambda *_: GatedBackend(concurrency=2, batch_size=8)
    main(prog_name="trt-skin")
