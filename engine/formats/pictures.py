"""PNG and JPEG files, and CNTK's lines of Base64 images. A picture is decoded only once its input is known."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nodewise.engine.errors import InputError
from nodewise.engine.formats.cntk_text import Step, Stream
from nodewise.engine.formats.limits import MAX_PIXELS, OverLimit, require_count

if TYPE_CHECKING:
    from PIL.Image import Image

MARKS = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff")
SUFFIXES = (".png", ".jpg", ".jpeg")
OTHER_SUFFIXES = (".gif", ".bmp", ".tif", ".tiff", ".webp", ".heic", ".avif")
# An optional sequence id, a class, and the Base64 of one of the marks above.
BASE64_MARK = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?:[^\t\n]{1,200}\t)?[0-9]{1,9}\t(?:iVBORw0KGg|/9j/)")
ORIENTATION = 0x0112


@dataclass(frozen=True, eq=False)
class Picture:
    title: str
    data: bytes

    @contextmanager
    def _opened(self) -> Iterator["Image"]:
        from PIL import Image  # It is slow to import, and most checks have no picture.

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of odd metadata, and of a size that is refused below.
                with Image.open(io.BytesIO(self.data), formats=("PNG", "JPEG")) as image:
                    require_count(self.title, image.width * image.height, MAX_PIXELS, "pixels")
                    yield image
        except Image.DecompressionBombError as error:
            raise OverLimit(f"{self.title} has more pixels than the limit of {MAX_PIXELS:,}.") from error
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise InputError("not_tensors", f"Cannot read {self.title}: it is no whole PNG or JPEG file.") from error

    def size(self) -> tuple[int, int]:
        """Height and width, upright."""
        with self._opened() as image:
            lies = image.getexif().get(ORIENTATION) in (5, 6, 7, 8)
            return (image.width, image.height) if lies else (image.height, image.width)

    def upright(self, mode: str) -> tuple["Image", bool]:
        """In 8 bits a channel, and whether its EXIF tag turned or mirrored it."""
        from PIL import Image, ImageOps

        with self._opened() as image:
            is_turned = image.getexif().get(ORIENTATION) in range(2, 9)
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):  # Pillow would cut 16-bit grey off at 255.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert(mode), is_turned


@dataclass(frozen=True, eq=False)
class Pictures:
    """One batch."""

    items: tuple[Picture, ...]


def read_base64_lines(data: bytes, title: str) -> tuple[Pictures, Stream]:
    """The pictures, and their classes as a sparse stream."""
    pictures, labels = list[Picture](), Stream(title, "labels")
    for number, line in enumerate(data.removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        if not (cells := line.strip().split(b"\t"))[0]:
            continue
        try:
            if len(cells) not in (2, 3) or not re.fullmatch(rb"[0-9]{1,9}", cells[-2]):
                raise ValueError
            picture = Picture(f"line {number} of {title}", base64.b64decode(cells[-1], validate=True))
        except ValueError:
            problem = "is not an optional id, a class and an image in Base64, with tabs between"
            raise InputError("not_tensors", f"Line {number} of {title} {problem}.") from None
        labels.steps.append(Step(number, len(pictures), np.ones(1), [int(cells[-2])]))
        pictures.append(picture)
    labels.sequences = len(pictures)
    return Pictures(tuple(pictures)), labels
