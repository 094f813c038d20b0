import base64
import io
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.runtime.fake import FakeBackend
from tests.runtime.pictures import SKIN, encoded, lesion, wait_until
from tests.tiny import trt_skin
from trt_skin.model import Model

FORM = {"Content_Type": "multipart/form-data; boundary=edge"}


def form(*files):
    head = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    return b"".join(head + file + b"\r\n" for file in files) + b"--edge--\r\n"


def post_all(server, pool, reds):
    """Returns once the server holds them all."""
    answers = [pool.submit(server.ask, "/predict", encoded(lesion(red))) for red in reds]
    wait_until(lambda: server.metric("trt_skin_queue_images") == len(answers))
    return answers


def reds_of(answers):
    return [round(255 * answer.result()[1]["probabilities"]["MEL"]) for answer in answers]


def test_the_answer_is_the_librarys_with_a_mask_or_its_outline(server, fake_bundle):
    image = encoded(lesion(200))
    with Model(fake_bundle, FakeBackend()) as model:
        expected = model.predict(image)
    code, answer = server.ask("/predict", image)
    assert (code, answer["label"], answer["mask"]) == (200, expected.label, None)
    assert answer["probabilities"] == expected.probabilities
    assert answer["measures"] == expected.measures._asdict()
    filled = np.zeros((answer["height"], answer["width"]), np.uint8)
    cv2.fillPoly(filled, [np.array(ring) for ring in answer["outline"]], 1)
    assert np.array_equal(filled, expected.mask)

    mask = server.ask("/predict?mask=png", form(image), **FORM)[1]["mask"]
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(mask))), 255 * expected.mask)
    assert server.ask("/predict?mask=none", image)[1] == {**answer, "outline": None}


def test_the_answer_names_its_threshold_and_classes_and_can_carry_a_preview(serve, server):
    assert server.ask("/predict", encoded(lesion(200)))[1]["suspicious"] is None
    server = serve("--threshold=0.6")
    answer = server.ask("/predict?preview=true", encoded(lesion(200, 1600, 1200)))[1]
    assert (answer["suspicious"], answer["threshold"]) == (True, 0.6)
    assert answer["label_name"] == answer["class_names"]["MEL"] == "Melanoma"
    assert answer["measures"]["touches_edge"] is False
    assert Image.open(io.BytesIO(base64.b64decode(answer["preview"]))).size == (800, 600)
    assert server.ask("/ready")[1]["threshold"] == 0.6
    bare = server.ask("/predict", encoded(np.full((40, 40, 3), SKIN, np.uint8)))[1]
    assert bare["suspicious"] is bare["preview"] is None


def test_bare_skin_has_no_outline_and_no_scores(server):
    answer = server.ask("/predict", encoded(np.full((40, 40, 3), SKIN, np.uint8)))[1]
    assert (answer["status"], answer["outline"], answer["probabilities"]) == ("no_lesion", [], {})


def test_concurrent_requests_share_batches_and_each_gets_its_own_answer(server):
    batches = server.metric("trt_skin_batch_size_count")
    with ThreadPoolExecutor(32) as pool, server.model_made_to("hold"):
        answers = post_all(server, pool, range(32))
    assert reds_of(answers) == list(range(32))
    assert server.metric("trt_skin_batch_size_count") - batches < 32


def test_a_full_queue_gets_503_and_is_not_ready_until_it_drains(server):
    with ThreadPoolExecutor(32) as pool, server.model_made_to("hold"):
        post_all(server, pool, range(32))
        code, answer = server.ask("/predict", bytes(2_000_000))
        assert code == 503 and "queue is full" in answer["detail"]
        assert (server.ask("/ready")[0], server.ask("/health")[0]) == (503, 200)
    assert server.ask("/ready")[0] == 200
    assert server.metric("trt_skin_requests_total", code="503") == 1


@pytest.mark.parametrize(
    ("path", "body", "headers", "code", "cause"),
    [
        ("", b"", {}, 422, "empty"),
        ("", b"some words", {}, 422, "not an image"),
        ("", encoded(lesion())[:200], {}, 422, "truncated"),
        ("?mask=gif", encoded(lesion()), {}, 422, "'outline'"),
        ("", form(b"1", b"2"), FORM, 400, "2 files"),
        ("", b"no form", FORM, 400, "form"),
        ("", bytes(9_000_000), {}, 413, "over 3 MB"),
        ("", [bytes(1_000_000)] * 9, {}, 413, "over 3 MB"),  # of unstated length
        ("", b"P6 20000 20000 255 ", {}, 413, "megapixels"),
    ],
    ids=range(9),
)
def test_a_bad_request_gets_its_cause(server, path, body, headers, code, cause):
    answer = server.ask(f"/predict{path}", body, **headers)
    assert answer[0] == code and cause in answer[1]["detail"]


def test_an_upload_stays_off_the_disk_and_a_dropped_one_frees_its_place(server):
    body, process = form(bytes(2_900_000)), psutil.Process(server.process.pid)
    head = f"POST /predict HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n"
    head += f"Content-Type: {FORM['Content_Type']}\r\n\r\n"
    written = process.io_counters().write_chars
    assert server.ask("/predict", body, **FORM)[0] == 422
    assert process.io_counters().write_chars - written < 100_000
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head.encode() + body[:-100])
        wait_until(lambda: server.metric("trt_skin_queue_images") == 1)
    wait_until(lambda: server.metric("trt_skin_queue_images") == 0)
    assert not list(server.folder.iterdir())


def test_the_server_outlives_a_failure_of_the_model(server):
    with server.model_made_to("fail"):
        assert server.ask("/predict", encoded(lesion()))[0] == 500
    assert server.ask("/predict", encoded(lesion()))[0] == 200


def test_it_listens_on_loopback_alone_and_names_a_port_in_use(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [s.laddr for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", server.port)]
    assert "choose another" in trt_skin("serve", "--port", server.port, status=2)


def test_sigterm_finishes_what_was_accepted(serve):
    server = serve()

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    with ThreadPoolExecutor(20) as pool, server.model_made_to("hold"):
        answers = post_all(server, pool, range(20))
        server.process.terminate()
        wait_until(refuses)
    assert reds_of(answers) == list(range(20))
    assert (server.process.wait(20), server.process.stderr.read()) == (0, "")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "'serve' extra" in trt_skin("serve", status=2)
