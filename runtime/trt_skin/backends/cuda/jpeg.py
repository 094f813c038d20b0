"""JPEG decoding on the GPU, by nvImageCodec."""

from typing import Any

from trt_skin.backends.cuda.arrays import ForeignArray
from trt_skin.backends.cuda.device import Device, Stream
from trt_skin.errors import needs_extra


class JpegDecoder:
    """Decodes on one stream, for one thread at a time, into a buffer that it reuses."""

    def __init__(self, device: Device, stream: Stream) -> None:
        with needs_extra("nvjpeg"):
            import nvidia.nvimgcodec as codec

        self._codec, self._stream = codec, stream
        kinds = (codec.BackendKind.GPU_ONLY, codec.BackendKind.HYBRID_CPU_GPU)
        self._decoder: Any = codec.Decoder(
            device_id=device.gpu.ordinal,
            max_num_cpu_threads=1,
            backends=[codec.Backend(kind) for kind in kinds],
            options=":fancy_upsampling=1",  # interpolate the chroma, as libjpeg does
        )
        self._parameters = codec.DecodeParams(apply_exif_orientation=False)
        self._image: Any = None
        device.on_close(self._release)

    def decode(self, data: bytes) -> ForeignArray | None:
        """Queue the decoding. The pixels last until the next call."""
        try:
            self._image = self._decoder.decode(
                self._codec.CodeStream(data),
                image=self._image,
                params=self._parameters,
                cuda_stream=self._stream.handle,
            )
        except (RuntimeError, ValueError):
            self._image = None
        return None if self._image is None else ForeignArray.of(self._image).as_rgb()

    def _release(self) -> None:
        self._image = None
        self._decoder = None
