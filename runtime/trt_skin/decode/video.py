"""A video's stills, and the search of its packets for holes and damage."""

import math
import re
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av
from av.video.reformatter import Interpolation, VideoReformatter

from trt_skin.decode import colour, jpeg
from trt_skin.decode.picture import Fit, Raster, Undecoded, plausible_aspect
from trt_skin.decode.video_ledger import Ledger, decoding_time
from trt_skin.errors import ImageError

MOST_PIXELS = 64_000_000
_CONTAINERS = "mov,avi,matroska,asf,flv,mpeg,mpegts,ogg,mxf,dv,h264,hevc,m4v,mpegvideo,ivf"
_TIMEOUT = 10  # seconds of silence from a camera
# A run of zeros that no sound packet has. Some decoders take any bytes at all for pixels.
_UNPADDED = ("vp8", "vp9", "wmv1", "wmv2", "msmpeg4v2", "msmpeg4v3")
_ZEROS = {
    **dict.fromkeys(("h264", "hevc", "mpeg4", "mpeg2video", "vc1"), bytes(64)),
    **dict.fromkeys((*_UNPADDED, "av1", "wmv3"), bytes(500)),
}
_TRANSPORT_UNITS = (188, 192, 204)  # bytes
_LONGEST_SEARCH = 1 << 26  # bytes
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")  # begins that part of a header
_UNSPECIFIED, _HDR = 2, (16, 18)  # in ITU-T H.273
# FFmpeg's quick conversion is a level or two too dark. With 16 bits, full chroma can lose green.
_FLAGS = {
    "rgb24": Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
    "rgb48le": Interpolation.AREA | Interpolation.ACCURATE_RND,
}
# From the signs of a display matrix's a, b, c and d, to EXIF's orientation.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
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
        allowed["fflags"] = "+sortdts"  # which makes it follow an AVI file's index
        self._container = av.open(
            address if live else f"file:{address}",  # or "12:30.mp4" names a protocol
            "r",
            options={"max_pixels": str(MOST_PIXELS)},
            container_options={"rtsp_flags": "prefer_tcp"} if live else allowed,
            timeout=_TIMEOUT if live else None,
        )
        self._path, self._live, self._ends_early = address, live, False
        try:
            self._stream = stream = self._choose_stream()
        except ImageError:
            self.close()
            raise
        self.fps = float(stream.average_rate or stream.guessed_rate or 0)
        self._step = 1 / (self.fps * stream.time_base) if self.fps else math.inf  # between stills
        self._ledger = Ledger(self._step)
        self._decoder = decoder = stream.codec_context
        decoder.copy_opaque = True
        # One of H.264's threads may hand a still out before another has flagged its damage.
        self.threads = 1 if decoder.name == "h264" else threads
        decoder.thread_type, decoder.thread_count = "FRAME", self.threads
        self._stated_colours = decoder.color_primaries, decoder.color_trc
        decoder.options = {"max_pixels": str(MOST_PIXELS)}

    def close(self) -> None:
        self._container.close()

    def stills(self) -> Iterator[VideoStill | None]:
        """In the order that they are shown, with None for each that is not sound."""
        ledger = self._ledger
        for packet, intact, after_hole in self._packets():
            if self._live and not (ledger.begun or packet.is_keyframe):
                continue  # a viewer joins between two key frames
            if after_hole:
                ledger.add(None)
            packet.opaque = entry = ledger.add(packet)
            if not (self._decode(packet) and intact):
                ledger.condemn(entry)
            yield from map(self._still, ledger.settled())
        if not self._decode(None) or self._ends_early:
            ledger.add(None)
        # PyAV drops the errors that threads report of the last packets, which then give no still.
        if self.threads > 1 and ledger.awaits_one_of_last(self.threads):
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

    def _packets(self) -> Iterator[tuple[Any, bool, bool]]:
        """Each with whether it looks intact, and whether others were lost just before it."""
        previous, previous_lost = None, False
        for packet, lost in self._demux():
            if self._live:
                yield packet, not packet.is_corrupt, False
                continue
            if previous is not None:
                # A hole seldom begins where a packet does.
                zeroed = memoryview(previous)[-8:] == bytes(8) == memoryview(packet)[:8]
                yield previous, self._is_intact(previous) and not (lost or zeroed), previous_lost
            previous, previous_lost = packet, lost
        if previous is not None:
            yield previous, self._is_intact(previous) and not self._ends_early, previous_lost

    def _demux(self) -> Iterator[tuple[Any, bool]]:
        """A demuxer skips what it cannot parse, and says nothing.

        A leap in time is no proof of that, since frame rates vary. It is a hole if bytes of the
        file were passed over as well.
        """
        container, previous = self._container, None
        # MP4 and AVI are read by their index, and WMV is full of padding.
        skips = container.format.name.startswith(("matroska", "mpeg", "flv"))
        matroska = container.format.name.startswith("matroska")  # which stores no decoding times
        transport, flagged = container.format.name == "mpegts", False
        carried = 0  # bytes of every stream's packets, from the previous still's on
        latest, end = -math.inf, 0.0
        try:
            for packet in container.demux():
                if packet.size and packet.pts is not None and matroska:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.size and packet.stream_index == self._stream.index:
                    time = (packet.pts or 0) if matroska else decoding_time(packet)
                    leap = time - latest > 1.5 * self._step and skips
                    lost = leap and _passed_over(previous, packet.pos, carried)
                    if lost and transport:  # whose sound may be handed over long after it was read
                        lost = not _is_in_step(self._path, previous, packet)
                    # A transport stream's parser may put the flag on the still before the hole.
                    suspect, flagged = flagged, transport and packet.is_corrupt
                    packet.is_corrupt = packet.is_corrupt or suspect
                    yield packet, lost
                    previous, carried, latest = packet, 0, max(latest, time)
                carried += packet.size
        except av.FFmpegError:
            self._ends_early = not self._live
        if transport and not self._live and _ends_inside_a_unit(container.size, previous):
            self._ends_early = True
        lacking = (container.duration or 0) / av.time_base - end  # seconds
        if matroska and lacking > 1:
            self._ends_early |= _passed_over(previous, container.size, carried)
        elif matroska and lacking * self.fps > 0.5:
            self._ends_early |= _has_zeros_after(self._path, previous, _ZEROS["vp9"])
        elif container.format.name == "asf":
            self._ends_early |= _has_zeros_after(self._path, previous, _blank_unit(self._path))

    def _is_intact(self, packet: Any) -> bool:
        if self._decoder.name == "mjpeg":  # libjpeg notices more than FFmpeg's decoder does
            return not packet.is_corrupt and jpeg.is_whole(bytes(packet))
        codec = self._decoder.codec.canonical_name
        if (zeros := _ZEROS.get(codec)) and zeros in (data := bytes(packet)):
            # Zeros may pad the end of a packet, and come before a start code.
            runs = re.finditer(re.escape(zeros) + rb"\0*", data)
            if codec in _UNPADDED or any(data[run.end() : run.end() + 1] > b"\1" for run in runs):
                return False
        return not packet.is_corrupt

    def _still(self, frame: av.VideoFrame | None) -> VideoStill | None:
        if frame is None:
            return None
        if frame.color_primaries == frame.color_trc == _UNSPECIFIED:  # as ProRes often has it
            frame.color_primaries, frame.color_trc = self._stated_colours
        orientation, sides = 1, frame.side_data
        if (matrix := sides.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
            kept = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
            orientation = _ORIENTATIONS.get(tuple((x > 0) - (x < 0) for x in kept), 1)
        profile = sides.get("ICC_PROFILE")
        stated = self._stream.sample_aspect_ratio or self._decoder.sample_aspect_ratio or 1
        aspect = plausible_aspect(float(stated))
        return VideoStill(frame, aspect, orientation, None if profile is None else bytes(profile))


def _passed_over(previous: Any, position: int | None, carried: int) -> bool:
    """Whether there are more bytes since a packet than packets and their wrapping account for."""
    if previous is None or previous.pos is None or position is None:
        return False
    return bool(position - previous.pos - carried > 1024 + carried // 8)


def _has_zeros_after(path: str, last: Any, zeros: bytes) -> bool:
    if last is None or last.pos is None:
        return False
    with open(path, "rb") as file:
        file.seek(last.pos)
        return zeros in file.read(_LONGEST_SEARCH)


def _blank_unit(path: str) -> bytes:
    """Zeros as long as one of a WMV file's equal units, which padding never fills."""
    with open(path, "rb") as file:
        properties = file.read(1 << 16).partition(_ASF_PROPERTIES)[2]
    return bytes(min(int.from_bytes(properties[80:84], "little") or 1 << 16, 1 << 16))


def _is_in_step(path: str, previous: Any, packet: Any) -> bool:
    """Whether each of a transport stream's units between two packets begins with the mark."""
    with open(path, "rb") as file:
        file.seek(previous.pos)
        data = file.read(min(packet.pos - previous.pos, _LONGEST_SEARCH))
    return any(not data[at::size].strip(b"G") for at in (0, 4) for size in _TRANSPORT_UNITS)


def _ends_inside_a_unit(size: int | None, last: Any) -> bool:
    """A transport stream states no length, but it is made of whole units."""
    if size is None or last is None or last.pos is None:
        return False
    return all(size % unit and (size - last.pos) % unit for unit in _TRANSPORT_UNITS)
