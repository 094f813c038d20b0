"""From what the user names to inputs, and from an input to its stills."""

from trt_skin.sources.listing import Listing

__all__ = ["Listing"]
