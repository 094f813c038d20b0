"""A video's stills, and which of them are lost or were predicted from damaged ones.

A decoder conceals damage and goes on, and every still up to the next key frame inherits it.
"""

import bisect
import math
import struct
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import av
from av.video.reformatter import Interpolation, VideoReformatter

from trt_skin.decode import colour
from trt_skin.decode.picture import Fit, Raster, Undecoded
from trt_skin.errors import ImageError

MOST_PIXELS = 64_000_000
_CONTAINERS = "mov,avi,matroska,asf,flv,mpeg,mpegts,ogg,mxf,dv,h264,hevc,m4v,mpegvideo,ivf"
_REORDERING = 16  # the most stills that a codec may show out of their order
_LONGEST_HOLE = 100_000  # stills
_TIMEOUT = 10  # seconds of silence from a camera
_HDR = (16, 18)
# FFmpeg's quick conversion is a level or two too dark. With 16 bits, full chroma can lose green.
_FLAGS = {
    "rgb24": Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
    "rgb48le": Interpolation.AREA | Interpolation.ACCURATE_RND,
}
# From the signs of a display matrix's a, b, c and d, to EXIF's orientation.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}

_thread = threading.local()


@dataclass(frozen=True, slots=True)
class VideoStill(Undecoded):
    """Left in YUV for the thread that takes it up, since one thread reads the whole video."""

    frame: av.VideoFrame
    pixel_aspect: float
    orientation: int
    profile: bytes | None

    def raster(self, fit: Fit) -> Raster:
        frame = self.frame
        if self.profile:
            to_srgb = colour.from_profile(self.profile)
        else:
            to_srgb = colour.from_codes(frame.color_primaries, frame.color_trc, tone_map=True)
        if not hasattr(_thread, "reformatter"):
            _thread.reformatter = VideoReformatter()
        layout = "rgb48le" if frame.color_trc in _HDR and not self.profile else "rgb24"
        width = max(1, round(frame.width * self.pixel_aspect))
        try:
            rgb = _thread.reformatter.reformat(
                frame,
                *fit.size(width, frame.height),
                layout,
                interpolation=_FLAGS[layout],
                dst_color_range="JPEG",
                threads=1,
            )
        except av.FFmpegError as error:
            raise ImageError(
                f"the video's colours are not supported ({frame.format.name}, matrix "
                f"{frame.colorspace} of ITU-T H.273): export it as H.264 in BT.709"
            ) from error
        return Raster(rgb.to_ndarray(), width, frame.height, to_srgb, self.orientation)


class Video:
    """An open file or RTSP stream. Raises `av.FFmpegError` or `ImageError` if it is neither."""

    def __init__(self, address: str, *, live: bool = False, threads: int = 1) -> None:
        # A playlist that is named *.mp4 must not lead FFmpeg to other files or to the network.
        allowed = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
        self._container = av.open(
            address,
            "r",
            options={"max_pixels": str(MOST_PIXELS)},
            container_options={"rtsp_flags": "prefer_tcp"} if live else allowed,
            timeout=_TIMEOUT if live else None,
        )
        self._live, self._ledger = live, _Ledger()
        try:
            self._stream = stream = self._choose_stream()
        except ImageError:
            self.close()
            raise
        self.fps = float(stream.average_rate or stream.guessed_rate or 0)
        self._decoder = decoder = stream.codec_context
        decoder.copy_opaque = True
        decoder.thread_type, decoder.thread_count = "FRAME", threads
        decoder.options = {"max_pixels": str(MOST_PIXELS), **_OPTIONS.get(decoder.name, {})}

    def close(self) -> None:
        self._container.close()

    def stills(self) -> Iterator[VideoStill | None]:
        """In the order that they are shown, with None for each that is not sound."""
        ledger = self._ledger
        for packet in self._packets():
            if self._live and not (ledger.begun or (packet is not None and packet.is_keyframe)):
                continue  # a viewer joins between two key frames
            entry = ledger.add(packet)
            if packet is not None:
                packet.opaque = entry
                if not self._decode(packet) or self._has_hole(packet):
                    ledger.condemn(entry)
                yield from map(self._still, ledger.settled())
        if not self._decode(None):
            ledger.flawless = False
        yield from map(self._still, ledger.settled(ended=True))

    @property
    def flawless(self) -> bool:
        """Whether no damage has been met, even in stills that have not been given out yet."""
        return self._ledger.flawless

    def _decode(self, packet: Any) -> bool:
        try:
            self._ledger.receive(self._decoder.decode(packet))
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            return False
        return True

    def _choose_stream(self) -> Any:
        cover = av.stream.Disposition.attached_pic
        streams = [one for one in self._container.streams.video if not one.disposition & cover]
        if not streams:
            raise ImageError("the file holds no video, perhaps only sound: check what was exported")
        stream: Any = self._container.streams.best("video")
        stream = stream if stream in streams else streams[0]
        if stream.codec_context is None:
            raise ImageError("the video's codec is not supported: export it as H.264 in MP4")
        if stream.codec_context.width * stream.codec_context.height > MOST_PIXELS:
            raise ImageError(
                f"the video is too large (over {MOST_PIXELS // 10**6} megapixels): shrink it first"
            )
        return stream

    def _packets(self) -> Iterator[Any]:
        """With None for each still that the container has lost.

        A demuxer skips what it cannot parse, and says nothing. A leap in time is no proof, since
        frame rates vary. It is a hole if bytes of the file were passed over as well.
        """
        stream, previous = self._stream, None
        step = 1 / (self.fps * stream.time_base) if self.fps else 0
        indexed = self._container.format.name.startswith("mov")  # every still is accounted for
        carried = 0  # bytes of every stream's packets since the previous still's began
        packets = self._container.demux()
        for packet in packets:
            if packet.stream_index == stream.index and packet.size:
                if previous and step and not indexed:
                    yield from [None] * _lost_between(previous, packet, carried, step)
                previous, carried = packet, 0
                yield packet
            carried += packet.size

    def _has_hole(self, packet: Any) -> bool:
        return False

    def _still(self, frame: av.VideoFrame | None) -> VideoStill | None:
        if frame is None:
            return None
        orientation, sides = 1, frame.side_data
        if (matrix := sides.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
            kept = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
            orientation = _ORIENTATIONS.get(tuple((x > 0) - (x < 0) for x in kept), 1)
        profile = sides.get("ICC_PROFILE")
        aspect = float(self._stream.sample_aspect_ratio or self._decoder.sample_aspect_ratio or 1)
        aspect = aspect if 1 / 4 <= aspect <= 4 else 1
        return VideoStill(frame, aspect, orientation, None if profile is None else bytes(profile))


_OPTIONS = {"mjpeg": {"err_detect": "explode"}}


def _lost_between(previous: Any, packet: Any, carried: int, step: float) -> int:
    if None in (previous.pos, packet.pos):
        return 0
    passed_over = packet.pos - previous.pos - carried
    if passed_over < 1024 + carried // 8:  # what containers add of their own
        return 0
    before, now = _time(previous), _time(packet)
    return min(max(0, round((now - before) / step) - 1), _LONGEST_HOLE)


def _time(packet: Any) -> int:
    return int(packet.dts if packet.dts is not None else packet.pts or 0)


@dataclass(slots=True, eq=False)
class _Entry:
    """One packet, which should give one still."""

    number: int  # in the order of decoding
    time: float  # when it is shown
    needs: int  # the number of the earliest packet that it may be predicted from
    shown: bool = True  # an edit list hides some


class _Ledger:
    """Holds each still back until all that it may be predicted from have been judged."""

    def __init__(self) -> None:
        self.begun = False  # whether a key frame has come
        self.flawless = True
        self._count = 0
        self._keys = (-1, -1)  # the numbers of the last two key frames
        self._key_time = self._latest = -math.inf
        self._damaged = [-1]  # sorted numbers. Nothing can be predicted from before the start
        self._awaited: dict[int, _Entry] = {}
        self._held: deque[tuple[_Entry, av.VideoFrame]] = deque()

    def add(self, packet: Any | None) -> _Entry:
        """None stands for a packet that is lost."""
        time = self._latest
        if packet is not None:
            time = packet.pts if packet.pts is not None else _time(packet)
            if packet.is_keyframe:
                earlier = self._keys[1] if self.begun else self._count
                self.begun, self._keys, self._key_time = True, (earlier, self._count), time
        # What is shown before its key frame may also be predicted from the group before.
        needs = self._keys[time >= self._key_time]
        entry = _Entry(self._count, time, needs, packet is None or not packet.is_discard)
        self._awaited[entry.number] = entry
        self._count, self._latest = self._count + 1, max(self._latest, time)
        if packet is None or packet.is_corrupt:
            self.condemn(entry)
        return entry

    def condemn(self, entry: _Entry) -> None:
        self.flawless = False
        bisect.insort(self._damaged, entry.number)

    def receive(self, frames: list[av.VideoFrame]) -> None:
        for frame in frames:
            entry: Any = frame.opaque
            if entry is None:
                continue
            if frame.is_corrupt or frame.decode_error_flags:
                self.condemn(entry)
            self._awaited.pop(entry.number, None)
            self._held.append((entry, frame))

    def settled(self, ended: bool = False) -> Iterator[av.VideoFrame | None]:
        while self._held:
            entry, frame = self._held[0]
            overtaken = [other for other in self._awaited.values() if other.time < entry.time]
            yield from self._write_off([other for other in overtaken if not self._is_sound(other)])
            unjudged = next(iter(self._awaited), math.inf) < entry.number
            if unjudged and not ended and len(self._held) <= _REORDERING:
                break
            self._held.popleft()
            if entry.shown:
                yield frame if self._is_sound(entry) else None
        # A sound packet may give no still: it is a second field, or repeats the one before.
        overdue = self._count - (0 if ended else 4 * _REORDERING)
        stale = list(takewhile(lambda entry: entry.number < overdue, self._awaited.values()))
        yield from self._write_off(stale)

    def _write_off(self, entries: list[_Entry]) -> Iterator[None]:
        for entry in entries:
            del self._awaited[entry.number]
            if entry.shown and not self._is_sound(entry):
                entry.shown = False
                yield None

    def _is_sound(self, entry: _Entry) -> bool:
        last_damage = self._damaged[bisect.bisect_right(self._damaged, entry.number) - 1]
        return last_damage < entry.needs
