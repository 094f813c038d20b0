"""From what the user names to a flat run of images."""

from trt_skin.sources.item import Item, describe
from trt_skin.sources.listing import Listing

__all__ = ["Item", "Listing", "describe"]
