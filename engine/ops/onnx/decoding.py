"""Decoding image files."""

import io

import numpy as np

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.registry import op

# Those that the specification lists. Some of Pillow's other readers start external programs.
FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@op("ImageDecoder", since=20, host=True)
def image_decoder(xp: ArrayModule, stream: Array, *, pixel_format: str = "RGB") -> Array:
    from PIL import Image

    grey = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=FORMATS) as image:
            pixels = np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB")))
    except (OSError, SyntaxError, Image.DecompressionBombError):  # The specification then asks for an empty image.
        return np.zeros((0, 0, 1 if grey else 3), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
