"""Runs neural networks quantized to 4, 3 or 1 bits, close to the hardware roofline."""

from ._native import Bit1, Encoder, Error, Fanout, Model, Search, Splats, Stream, __version__, quantize, splat

__all__ = [
    "Bit1",
    "Encoder",
    "Error",
    "Fanout",
    "Model",
    "Search",
    "Splats",
    "Stream",
    "__version__",
    "quantize",
    "splat",
]
