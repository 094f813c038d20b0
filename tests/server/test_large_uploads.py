"""Images that wait for memory leave the stream's threads to the others."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvicorn

from tests.runtime.fake import FakeBackend
from tests.runtime.pictures import encoded, lesion, wait_until
from tests.server.client import Client
from trt_skin.decode import budget
from trt_skin.model import Model
from trt_skin.server.app import create_app


@pytest.fixture
def client(fake_bundle, monkeypatch):
    """Of a server in this process, which shares its budget with the test."""
    monkeypatch.setenv("TRT_SKIN_THREADS", "2")
    with (
        Model(fake_bundle, FakeBackend()) as model,
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(1) as thread,
    ):
        server = uvicorn.Server(uvicorn.Config(create_app(model, 32, 1 << 20), log_config=None))
        thread.submit(server.run, [listener])
        yield Client(f"http://127.0.0.1:{listener.getsockname()[1]}", None, None)
        server.should_exit = True


def test_a_small_image_passes_large_ones_that_wait(client):
    large = encoded(np.zeros((3000, 3000), np.uint8))
    with ThreadPoolExecutor(8) as pool, budget.reserve(1 << 30):
        waiting = [pool.submit(client.ask, "/predict", large) for _ in range(8)]
        wait_until(lambda: client.metric("trt_skin_queue_images") == 8)
        for _ in range(60):
            assert client.ask("/predict", encoded(lesion()))[0] == 200
        assert not any(future.done() for future in waiting)
    assert [future.result()[0] for future in waiting] == [200] * 8
