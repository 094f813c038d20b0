"""A camera on loopback: RTSP with basic authentication, and JPEG over RTP (RFC 2435)."""

import base64
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress

from tests.runtime.pictures import encoded, lesion

_DESCRIPTION = "v=0\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 26\r\na=framerate:50\r\na=control:0\r\n"


@contextmanager
def camera(credentials, frames):
    """Yield the port of a camera whose frame N is a lesion with a red of 2N, to one viewer."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=_serve, args=(server, credentials, frames), daemon=True)
        thread.start()
        yield server.getsockname()[1]


def _serve(server, credentials, frames):
    with suppress(OSError), server.accept()[0] as connection, connection.makefile() as requests:
        while request := requests.readline():
            lines = iter(requests.readline, "\n")
            headers = dict(line.strip().split(": ", 1) for line in lines)
            method, body, status = request.split()[0], "", "200 OK"
            extra = "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1"
            if headers.get("Authorization") != f"Basic {base64.b64encode(credentials).decode()}":
                status, extra = "401 Unauthorized", 'WWW-Authenticate: Basic realm="test"'
            elif method == "DESCRIBE":
                body, extra = _DESCRIPTION, "Content-Type: application/sdp"
            head = f"RTSP/1.0 {status}\r\nCSeq: {headers['CSeq']}\r\n{extra}\r\n"
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            if method == "PLAY":
                for number in range(frames):
                    connection.sendall(_packet(number))
                    time.sleep(0.02)
                return


def _packet(number):
    jpeg = encoded(lesion(2 * number % 256), "JPEG", quality=90, subsampling=2)
    tables = b"".join(part[1:65] for part in jpeg.split(b"\xff\xdb\x00\x43")[1:3])
    scan = jpeg[jpeg.index(b"\xff\xda") + 14 : -2]
    rtp = struct.pack(">BBHII", 0x80, 0x80 | 26, number, number * 1800, 1)
    payload = rtp + struct.pack(">I4BHH", 0, 1, 255, 160 // 8, 120 // 8, 0, 128) + tables + scan
    return struct.pack(">cBH", b"$", 0, len(payload)) + payload
