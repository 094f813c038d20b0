import os
import subprocess
import sys

import pytest

from tests.runtime.conftest import REPOSITORY, fake_bundle  # noqa: F401
from tests.server.client import Client


@pytest.fixture(scope="module")
def serve(fake_bundle, tmp_path_factory):  # noqa: F811
    """Start `trt-skin serve` on the fake back end, with a folder of its own for every file."""
    processes = []

    def start(*arguments):
        folder = tmp_path_factory.mktemp("server")
        environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), "TMPDIR": str(folder)}
        words = ["-m", "tests.server.gated", "serve", "--port=0", "--model", fake_bundle.folder]
        process = subprocess.Popen(
            [sys.executable, *words, *arguments],
            cwd=folder,
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        assert process.stderr.readline().startswith("Using fake")
        return Client(process.stderr.readline().split()[-1], process, folder)

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture(scope="module")
def server(serve):
    return serve("--max-megabytes=3", "--queue=32")
