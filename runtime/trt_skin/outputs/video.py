"""Annotated videos, put together from their stills' overlays so that a run can resume."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import simplejpeg

from trt_skin.answers import drawing
from trt_skin.answers.columns import Columns, Row
from trt_skin.answers.legend import Legend
from trt_skin.bundle import Bundle
from trt_skin.decode.picture import Pixels
from trt_skin.errors import TrtSkinError

_USUAL_FPS = 25  # for a camera that states none
_BT709 = 1  # in H.273's lists of primaries, transfer curves and matrices
_LIMITED_RANGE = 1


def write_video(
    path: Path, bundle: Bundle, stills: Iterable[tuple[Path, Sequence[Any]]], fps: float | None
) -> None:
    """H.264 in MP4, as browsers play it. A still is its overlay's path and its steadied row."""
    import av

    pictures = _steady_pictures(stills, Legend.of(bundle))
    first = next(pictures)
    height, width = (side + side % 2 for side in first.shape[:2])  # H.264's sides are even
    rate = Fraction(fps if fps and 0.01 <= fps <= 1000 else _USUAL_FPS).limit_denominator(1001)
    # An absolute path, since FFmpeg takes "12:30.mp4" for a protocol and an address.
    with av.open(str(path.absolute()), "w", "mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "18"})
        encoder = stream.cctx
        encoder.width, encoder.height, encoder.pix_fmt = width, height, "yuv420p"
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
        encoder.color_range = _LIMITED_RANGE
        for number, pixels in enumerate(chain([first], pictures)):
            # This also evens out a stream that changes its size on the way.
            picture = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                width, height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            picture.pts = number
            container.mux(stream.encode(picture))
        container.mux(stream.encode(None))


def _steady_pictures(
    stills: Iterable[tuple[Path, Sequence[Any]]], legend: Legend
) -> Iterator[Pixels]:
    """A still fills the gap before it, so a video with dropped stills keeps its pace."""
    columns, last = Columns(legend.classes), None
    for overlay, values in stills:
        row = columns.row(values[: len(columns.names)])
        try:
            pixels = simplejpeg.decode_jpeg(overlay.read_bytes())
        except ValueError as error:
            raise TrtSkinError(f"{overlay} is damaged: delete it, and add --resume") from error
        _recaption(pixels, row, legend)
        for _ in range(1 if last is None else row["frame"] - last):
            yield pixels
        last = row["frame"]


def _recaption(pixels: Pixels, row: Row, legend: Legend) -> None:
    """Hide the still's own answer under the steady one, on a ground that keeps its width."""
    if row["steady_label"] is None:
        return

    def caption(label: str, malignant: float | None, suspicious: bool | None) -> list[drawing.Line]:
        return drawing.caption(
            legend, row["status"], label, malignant, suspicious, row["touches_edge"]
        )

    own = caption(row["label"], row["malignant"], row["suspicious"])
    steady = caption(row["steady_label"], row["steady_malignant"], row["steady_suspicious"])
    longest = [
        legend.verdict(0.0, False) if legend.threshold is not None else "",
        *map(legend.title, legend.classes),
    ]
    height, _ = drawing.caption_shape(pixels, own)
    _, width = drawing.caption_shape(pixels, [*own, *map(drawing.Line, longest)])
    drawing.draw_caption(pixels, steady, cover=(height, width))
