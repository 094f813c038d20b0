"""A mask as an 8-bit grey PNG, written from its runs without ever drawing its pixels.

A general encoder spends milliseconds on each megapixel to rediscover the runs. In DEFLATE
(RFC 1951) a run is one literal byte and then copies of the byte before, so its bits depend on its
length alone and can be looked up. PNG's filter byte before each row is 0, like the background.
"""

import struct
import zlib

import numpy as np

from trt_skin.masks.runs import Runs

_LONGEST_COPY = 258
_REMEMBERED = 4096  # longer runs are few, and would be costly to keep


def encode_mask(runs: Runs) -> bytes:
    lengths = runs.lengths(margin=1)
    lengths[1::2] *= -1
    final_fixed_block, end_of_block = b"\1\1\0", _symbol(256)
    bits = b"".join([final_fixed_block, *map(_BITS.__getitem__, lengths.tolist()), end_of_block])
    deflated = np.packbits(np.frombuffer(bits, np.uint8), bitorder="little").tobytes()
    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            _chunk(b"IHDR", struct.pack(">II5B", runs.width, runs.height, 8, 0, 0, 0, 0)),
            _chunk(b"IDAT", b"\x78\x01" + deflated + _adler32(runs)),
            _chunk(b"IEND", b""),
        ]
    )


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _adler32(runs: Runs) -> bytes:
    """zlib's checksum: the sum of the bytes, and their sum weighted by distance from the end."""
    total = (runs.width + 1) * runs.height
    length = runs.stop - runs.start
    first_weight = total - 1 - runs.row * (runs.width + 1) - runs.start
    weights = int(length @ (2 * first_weight - length + 1)) // 2
    return struct.pack(
        ">HH", (total + 255 * weights) % 65521, (1 + 255 * int(length.sum())) % 65521
    )


def _symbol(symbol: int) -> bytes:
    """A symbol's fixed Huffman code, as one byte for each bit."""
    if symbol < 144:
        code, size = symbol + 48, 8
    elif symbol < 256:
        code, size = symbol + 256, 9
    elif symbol < 280:
        code, size = symbol - 256, 7
    else:
        code, size = symbol - 88, 8
    return bytes(code >> bit & 1 for bit in reversed(range(size)))


def _copy(length: int) -> bytes:
    """Repeat the last byte 3 to 258 times."""
    distance_one = bytes(5)
    if length == _LONGEST_COPY:
        return _symbol(285) + distance_one
    rest = length - 3
    extra = max(0, rest.bit_length() - 3)
    code = _symbol(257 + 4 * extra + (rest >> extra))
    return code + bytes(rest >> bit & 1 for bit in range(extra)) + distance_one


class _RunBits(dict[int, bytes]):
    """The bits of a run by its length, which is negative for lesion."""

    def __missing__(self, length: int) -> bytes:
        literal = _LITERALS[length < 0]
        copies, rest = divmod(abs(length) - 1, _LONGEST_COPY)
        bits = literal + _COPIES[-1] * copies + (_COPIES[rest - 3] if rest > 2 else literal * rest)
        if abs(length) < _REMEMBERED:
            self[length] = bits
        return bits


_LITERALS = (_symbol(0), _symbol(255))
_COPIES = [_copy(length) for length in range(3, _LONGEST_COPY + 1)]
_BITS = _RunBits({0: b""})
