"""DICOM images. Only the tags that describe pixels are looked at, never the patient's."""

import io
import math
import struct
import threading
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trt_skin.decode import budget, containers, jpeg, metadata, photos
from trt_skin.decode.arrays import eight_bits, white_level
from trt_skin.decode.failures import decoding
from trt_skin.decode.formats import format_of
from trt_skin.decode.picture import FULL_SIZE, Fit, Raster, Spacing, check_size, plausible_aspect
from trt_skin.errors import ImageError, needs_extra

with needs_extra("dicom"):
    import pydicom
    from pydicom import encaps, filereader, pixels, uid

MOST_FRAMES = 100_000
_MOST_FRAGMENTS = 1_000_000
_LARGEST_INFLATED = 256_000_000
_PIXEL_DATA, _ITEM, _END_OF_ITEMS = (0x7FE0, 0x0010), (0xFFFE, 0xE000), (0xFFFE, 0xE0DD)
_UNDEFINED_LENGTH = 0xFFFFFFFF
_FLOAT_PIXEL_DATA = ((0x7FE0, 0x0008), (0x7FE0, 0x0009))
_COLOURS = (
    *("RGB", "MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"),
    *("YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT"),
)

_Span = tuple[int, int]  # an offset in the file, and a length


class DicomImage:
    """A file's tags, and where its frames lie. Each frame is read only when it is decoded."""

    def __init__(self, open_file: Callable[[], AbstractContextManager[IO[bytes]]]) -> None:
        self._open = open_file
        self.lock = threading.Lock()  # a dataset parses its elements in place, at first use
        with open_file() as file:
            file = self._read_tags(file)
            length = self._pixels_length(file)
            dataset = self.dataset
            self._size = width, height = int(dataset.Columns), int(dataset.Rows)
            check_size(width, height)
            self._colours = str(dataset.PhotometricInterpretation).upper()
            self._bits, self._samples = int(dataset.BitsStored), int(dataset.SamplesPerPixel)
            self._encapsulated = length == _UNDEFINED_LENGTH
            known = self._encapsulated or self._colours in _COLOURS
            if dataset.BitsAllocated not in (8, 16, 32) or not known:
                raise ImageError(
                    "the DICOM file's kind of pixels is not supported: export it as 8-bit RGB"
                )
            if not 0 < self._bits <= dataset.BitsAllocated or self._samples not in (1, 3):
                raise _disagreement("Bits Stored and Samples per Pixel")
            self.frames = int(dataset.get("NumberOfFrames") or 1)
            if not 0 < self.frames <= MOST_FRAMES:
                raise ImageError(
                    f"the DICOM file declares {self.frames:,} frames, and 1 to {MOST_FRAMES:,} "
                    "are read: export it again"
                )
            self._spans = self._fragments(file) if self._encapsulated else self._runs(file, length)

    def only_raster(self, fit: Fit) -> Raster:
        if self.frames > 1:
            raise ImageError(
                f"the DICOM file has {self.frames} frames: name it *.dcm, "
                "and give its path to stream() or `trt-skin infer`"
            )
        return self.raster(0, fit)

    def raster(self, frame: int, fit: Fit) -> Raster:
        with self.lock:
            declared, spacing = self._declared_colours(), self._spacing(frame)
            aspect = self._pixel_aspect()
        with self._open() as file, budget.reserve(self._memory_for(file, frame, fit)):
            raster = self._decode(_read(file, self._spans[frame]), fit).lightened(fit)
        # Converters put sRGB in the tags by default, so what the frame itself says comes first.
        to_srgb = raster.to_srgb or metadata.conversion_of(declared, None)
        return Raster(raster.pixels, *self._size, to_srgb, spacing=spacing, pixel_aspect=aspect)

    def memory_for(self, frame: int, fit: Fit) -> int:
        with self._open() as file:
            return self._memory_for(file, frame, fit)

    def _memory_for(self, file: IO[bytes], frame: int, fit: Fit) -> int:
        spans = self._spans[frame]
        head = _read(file, [(spans[0][0], min(spans[0][1], 1 << 17))])
        kind = self._kind(head)
        memory = math.prod(self._size) * (32 if kind == "JPEG2000" else 12)
        if kind == "JPEG" and self._samples == 3 and self._bits == 8:
            with suppress(ValueError, struct.error):  # the header may be longer than that
                memory = jpeg.memory_for(jpeg.read_header(head), fit)
        return memory + 3 * sum(length for _, length in spans)

    def _read_tags(self, file: IO[bytes]) -> IO[bytes]:
        """Returns the file that holds the pixels, placed at them."""
        head = file.read(132)
        if head.startswith(b"DICM") and not head.endswith(b"DICM"):  # the mark with no preamble
            file = self._keep(head[4:] + file.read())
        file.seek(0)
        self.deflated = inflated_size(file) > 0
        file.seek(0)
        self.dataset = dataset = pydicom.dcmread(file, force=True, stop_before_pixels=True)
        unstated = uid.ImplicitVRLittleEndian
        self._syntax = uid.UID(dataset.file_meta.get("TransferSyntaxUID") or unstated)
        self._order = ">" if dataset.original_encoding[1] is False else "<"
        if self.deflated:
            inflated: Any = dataset.buffer
            offset, file = inflated.tell(), self._keep(inflated.getvalue())
            file.seek(offset)
        dataset.buffer = None
        return file

    def _keep(self, data: bytes) -> IO[bytes]:
        self._open = partial(io.BytesIO, data)
        return io.BytesIO(data)

    def _pixels_length(self, file: IO[bytes]) -> int:
        head = file.read(8).ljust(8, b"\0")
        tag = struct.unpack(f"{self._order}HH", head[:4])
        if tag in _FLOAT_PIXEL_DATA:
            raise ImageError("DICOM with floating-point pixels is not supported: export it as RGB")
        if tag != _PIXEL_DATA:
            raise ImageError(
                "the DICOM file has no pixels: it is truncated, or a report and not an image"
            )
        self._words = head[4:6] == b"OW"
        explicit = head[4:] in (b"OB\0\0", b"OW\0\0", b"UN\0\0")
        return int(struct.unpack(f"{self._order}I", file.read(4) if explicit else head[4:])[0])

    def _runs(self, file: IO[bytes], length: int) -> list[list[_Span]]:
        """Where the frames of uncompressed pixels lie."""
        start = file.tell()
        if start + length > file.seek(0, io.SEEK_END):
            raise EOFError
        samples = 2 if self._colours == "YBR_FULL_422" else self._samples
        size = math.prod(self._size) * samples * self.dataset.BitsAllocated // 8
        spare = length - size * self.frames
        file.seek(start + size * self.frames)
        if spare < 0 or (spare > 1 and file.read(min(spare, 1 << 20)).strip(b"\0")):
            raise _disagreement("size, samples or number of frames")
        # An odd last byte may have changed places with its padding.
        return [[(start + frame * size, size + size % 2)] for frame in range(self.frames)]

    def _fragments(self, file: IO[bytes]) -> list[list[_Span]]:
        """Where compressed frames lie. The table of offsets is often empty, and sometimes wrong."""
        if self._syntax in uid.MPEGTransferSyntaxes:
            raise ImageError("video inside DICOM is not supported: export it as MP4")
        frames: list[list[_Span]] = []
        offset, size = file.tell(), file.seek(0, io.SEEK_END)
        for number in range(_MOST_FRAGMENTS):
            file.seek(offset)
            group, element, length = struct.unpack("<HHI", file.read(8))
            if (group, element) == _END_OF_ITEMS:
                break
            span, offset = (offset + 8, length), offset + 8 + length
            if (group, element) != _ITEM or offset > size:
                raise EOFError
            if not (number and length):  # the first item is the table
                continue
            first = self._kind(file.read(min(length, 16))) or self._syntax == uid.RLELossless
            if first or not frames:
                frames.append([])
            frames[-1].append(span)
        else:
            raise ImageError(f"the DICOM file has over {_MOST_FRAGMENTS:,} pieces: export it again")
        if len(frames) != self.frames:
            raise _disagreement("number of frames")
        return frames

    def _kind(self, head: bytes) -> str | None:
        """A compressed frame's format by its own first bytes, whatever the syntax says."""
        kind = format_of(head) if self._encapsulated else None
        return kind if kind in ("JPEG", "JPEG2000", "PNG") else None

    def _decode(self, data: bytes, fit: Fit) -> Raster:
        """Where a compressed frame has fewer bits than the tags say, its own count holds."""
        kind, samples, bits = self._kind(data[:16]), self._samples, self._bits
        syntax = self._syntax
        photograph = self._colours in ("RGB", "MONOCHROME2") or self._colours.startswith("YBR")
        if kind == "JPEG":
            header = jpeg.read_header(data)
            self._check_size(header.width, header.height)
            if header.readable and (len(header.components) > 3 or bits == 8 or photograph):
                return self._from_jpeg(data, header, fit if photograph else FULL_SIZE)
            if not data.rstrip(b"\0\xff").endswith(b"\xd9"):
                raise EOFError
            samples, bits = len(header.components) // 3, min(bits, header.bits)
            syntax = uid.JPEGLSNearLossless if header.kind == jpeg.LS else syntax
        elif kind:
            self._check_size(*photos.size_of(io.BytesIO(data), kind))
            if kind == "PNG" or (photograph and self._is_usual_jpeg2000(data)):
                return photos.from_file(io.BytesIO(data), kind, fit)
            containers.check_holes(io.BytesIO(data), kind, math.prod(self._size))
            samples, stated, _ = containers.jpeg2000_samples(data)
            bits = min(bits, stated)
            syntax = syntax if syntax in uid.JPEG2000TransferSyntaxes else uid.JPEG2000
        elif self._encapsulated and self._syntax == uid.RLELossless:
            spare = _run_length_size(data) - math.prod(self._size)
            if spare >= min(self._size):  # less is padding
                raise _disagreement("Rows and Columns")
        if samples != self._samples:
            raise _disagreement("Samples per Pixel")
        if self._colours.startswith("YBR_FULL") and self.dataset.BitsAllocated > 8:
            raise ImageError("DICOM in YBR of over 8 bits is not supported: export it as RGB")
        return self._from_values(self._by_pydicom(data, syntax), bits, fit)

    def _check_size(self, width: int, height: int) -> None:
        if (width, height) != self._size:
            raise _disagreement("Rows and Columns")

    def _from_jpeg(self, data: bytes, header: jpeg.Header, fit: Fit) -> Raster:
        """The JPEG's markers say what its components are. Only if they do not, the tags do."""
        coloured = len(header.components) > 3
        unmarked = coloured and not (header.marked or header.subsampled)
        if unmarked and self._colours == "RGB":
            data = jpeg.as_rgb_inside(data)
        if header.kind == jpeg.LOSSLESS:  # whose components libjpeg never converts
            data = jpeg.as_rgb_inside(jpeg.tidied(data, header, colour_markers=False))
        with decoding("embedded JPEG"):  # libjpeg's complaints quote no tag
            values = jpeg.decode(data, header, fit)
        if header.kind == jpeg.LOSSLESS and coloured and self._colours.startswith("YBR"):
            values = pixels.convert_color_space(values, "YBR_FULL", "RGB")
        if not coloured and self._colours in ("MONOCHROME1", "PALETTE COLOR"):
            return self._from_values(values[..., 0], 8, fit)
        exif = metadata.parse_exif(header.info.get("exif"))
        to_srgb = metadata.conversion_of(header.info, exif)
        if "icc_profile" in header.info:  # even sRGB's comes before the tags
            to_srgb = to_srgb or np.copy
        return Raster(values, *self._size, to_srgb)

    def _is_usual_jpeg2000(self, data: bytes) -> bool:
        """Whether it means inside DICOM what it would mean as a file."""
        _, bits, signed = containers.jpeg2000_samples(data)
        transformed = data[data.find(b"\xff\x52\x00") + 8] == 1  # and so comes out as RGB
        is_rgb = transformed or "YBR_FULL" not in self._colours
        return is_rgb and not signed and bits <= self._bits

    def _by_pydicom(self, data: bytes, syntax: uid.UID) -> NDArray[Any]:
        if not self._encapsulated:
            syntax = uid.ExplicitVRBigEndian if self._order == ">" else uid.ExplicitVRLittleEndian
        elif syntax == uid.UID("1.2.840.10008.1.2.1.98"):  # uncompressed, though in fragments
            syntax = uid.ExplicitVRLittleEndian
        else:
            _check_decoder(syntax, data)
            data = encaps.encapsulate([data])
        with self.lock:
            options = pixels.as_pixel_options(self.dataset, number_of_frames=1)
        options.pop("extended_offsets", None)
        options.setdefault("planar_configuration", 0)
        options.update(pixel_keyword="PixelData", pixel_vr="OW" if self._words else "OB")
        options["correct_unused_bits"] = bool(options.get("pixel_representation"))  # the sign
        data += bytes(len(data) % 2)
        return pixels.get_decoder(syntax).as_array(data, index=0, **options)[0]

    def _stored_bits(self, values: NDArray[Any]) -> NDArray[Any]:
        """Without the unused bits: those below the high ones, or above, where grey has overlays."""
        if values.dtype.kind != "u" or not int(values.max()) >> self._bits:
            return values
        with self.lock:
            below = int(self.dataset.get("HighBit") or 0) + 1 - self._bits
        if below <= 0 and self._samples > 1:
            raise _disagreement("Bits Stored")
        return (values >> max(below, 0)) & (2**self._bits - 1)

    def _from_values(self, values: NDArray[Any], bits: int, fit: Fit) -> Raster:
        values = np.atleast_3d(self._stored_bits(values))
        with self.lock:
            table = self._palette() if self._colours == "PALETTE COLOR" else None
            largest = self.dataset.get("LargestImagePixelValue")
        lowest, white = -(2 ** (bits - 1)) if values.dtype.kind == "i" else 0, 2**bits - 1
        if table is None and bits == 16 and not lowest:
            white = white_level(int(values.max()), largest if isinstance(largest, int) else None)

        def rows(top: int, end: int) -> NDArray[Any]:
            band = values[top:end]
            if table is not None:
                return table.take(band[..., 0].astype(np.intp) - lowest, axis=0, mode="clip")
            if band.dtype != np.uint8 or bits != 8:
                scaled = (band.astype(np.float32) - lowest) * (255 / white)
                band = np.rint(scaled.clip(0, 255)).astype(np.uint8)
            return 255 - band if self._colours == "MONOCHROME1" else band

        return Raster(photos.in_bands(rows, *self._size, fit), *self._size)

    def _palette(self) -> NDArray[np.uint8]:
        """The colour of every value, from the lowest."""
        count = 1 << min(self._bits, 16)
        lowest = -count // 2 if self.dataset.PixelRepresentation else 0
        palette = self.dataset.group_dataset(0x0028)
        palette.file_meta = self.dataset.file_meta
        # pydicom reads a plain table in this machine's byte order, whatever the file's is.
        for name in ("Red", "Green", "Blue", "Alpha") if self._order == ">" else ():
            if data := palette.get(keyword := f"{name}PaletteColorLookupTableData"):
                palette.add_new(keyword, "OW", np.frombuffer(data, ">u2").astype("=u2").tobytes())
        table = pixels.apply_color_lut(np.arange(lowest, lowest + count), palette)[:, :3]
        return table.astype(np.uint8) if table.max() < 256 else eight_bits(table)

    def _declared_colours(self) -> metadata.Info:
        for holder in [self.dataset, *self.dataset.get("OpticalPathSequence", [])[:1]]:
            profile, name = holder.get("ICCProfile"), holder.get("ColorSpace")
            if profile or name:
                return {"icc_profile": profile, "colour_space": str(name or "")}
        return {}

    def _spacing(self, frame: int) -> Spacing | None:
        groups = [
            *self.dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1],
            *self.dataset.get("SharedFunctionalGroupsSequence", []),
        ]
        holders = [item for group in groups for item in group.get("PixelMeasuresSequence", [])]
        for holder in [*holders, self.dataset]:
            try:
                down, across = map(float, holder.PixelSpacing)
            except (AttributeError, TypeError, ValueError):
                continue
            if 0 < across < math.inf and 0 < down < math.inf:
                return across, down
        return None

    def _pixel_aspect(self) -> float:
        """What a file with no spacing has to state if its pixels are not square."""
        try:
            down, across = map(float, self.dataset.PixelAspectRatio)
        except (AttributeError, TypeError, ValueError):
            return 1.0
        return plausible_aspect(across / down) if down else 1.0


def _read(file: IO[bytes], spans: list[_Span]) -> bytes:
    parts = []
    for offset, length in spans:
        file.seek(offset)
        parts.append(file.read(length))
    return b"".join(parts)


def _run_length_size(data: bytes) -> int:
    """The bytes that an RLE frame's first segment unpacks to. pydicom drops those too many."""
    at, end = struct.unpack_from("<4xII", data)
    size, end = 0, min(end or len(data), len(data))
    while at + 1 < end:
        if (code := data[at]) < 128:  # bytes to copy
            size, at = size + code + 1, at + code + 2
        elif code > 128:  # a byte to repeat
            size, at = size + 257 - code, at + 2
        else:
            at += 1
    return size


def _disagreement(tags: str) -> ImageError:
    return ImageError(f"the DICOM file's tags ({tags}) disagree with its pixels: export it again")


def inflated_size(file: IO[bytes]) -> int:
    """Zero unless deflated. pydicom inflates such a file whole, however large that makes it."""
    filereader.read_preamble(file, force=True)  # type: ignore[arg-type]
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)  # type: ignore[arg-type]
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return 0
    stream, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not stream.eof and (block := file.read(1 << 14)):
        if (size := size + len(stream.decompress(block))) > _LARGEST_INFLATED:
            raise ImageError("the deflated DICOM file is too large (over 256 MB): decompress it")
    return size


def _check_decoder(syntax: uid.UID, data: bytes) -> None:
    """Name the package that pydicom's own table lists for the syntax."""
    advice = "export it uncompressed or as baseline JPEG"
    try:
        plugins = set(pixels.get_decoder(syntax).available_plugins)
    except NotImplementedError:
        raise ImageError(f"the DICOM file's compression is not supported: {advice}") from None
    if syntax in uid.JPEG2000TransferSyntaxes:
        package = "pylibjpeg pylibjpeg-openjpeg"
        samples, bits, _ = containers.jpeg2000_samples(data)
        if samples > 1 and bits > 8:
            plugins.discard("pillow")  # which has no such mode
    elif syntax in uid.JPEGLSTransferSyntaxes:
        package = "pyjpegls"
    else:
        package = "pylibjpeg pylibjpeg-libjpeg"
    if syntax in uid.JPEGTransferSyntaxes:
        if format_of(data[:16]) != "JPEG":
            raise EOFError
        plugins.discard("pillow")  # what it can read does not come here
    if not plugins:
        raise ImageError(
            f"no installed decoder reads this DICOM file's {syntax.name}: "
            f"{advice}, or pip install {package}"
        )
