"""The one way from a file, bytes or pixels to the frame that the networks see."""

from trt_skin.decode.picture import MAX_PIXELS, Picture
from trt_skin.decode.read import Decoded, ImageSource, plain_jpeg, read_frame, read_picture

__all__ = [
    "MAX_PIXELS",
    "Decoded",
    "ImageSource",
    "Picture",
    "plain_jpeg",
    "read_frame",
    "read_picture",
]
