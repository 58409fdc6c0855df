"""Loads an image as an upright RGB picture, at the size that the model will see."""

import base64
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from veizik_base.errors import InputError

MAX_SOURCE_PIXELS = 150_000_000
_TOKEN_SIDE = 32  # One token covers a square of this side.
# Naming them keeps out the formats that Pillow opens by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SAVE_AGAIN = "Save it as JPEG, PNG or WebP and try again."


@dataclass(frozen=True)
class Picture:
    png: bytes
    width: int
    height: int

    @property
    def tokens(self) -> int:
        return self.width * self.height // _TOKEN_SIDE**2

    @property
    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def fitted_size(width: int, height: int, max_pixels: int) -> tuple[int, int]:
    """Return the nearest size in whole tokens that keeps the proportions and the pixel limit."""
    budget = max(1, max_pixels // _TOKEN_SIDE**2)
    columns, rows = max(1, round(width / _TOKEN_SIDE)), max(1, round(height / _TOKEN_SIDE))
    if columns * rows > budget:
        scale = math.sqrt(budget / (width * height))
        columns, rows = max(1, int(width * scale)), max(1, int(height * scale))
        # The short side can't shrink below one token, so a very thin image loses length instead.
        columns, rows = min(columns, budget), min(rows, budget)
    return columns * _TOKEN_SIDE, rows * _TOKEN_SIDE


def load_picture(source: Path | bytes, max_pixels: int, what: str = "image") -> Picture:
    with open_image(source, what) as image:
        # A JPEG can be decoded at a fraction of its size, for a fraction of the work.
        image.draft(None, fitted_size(*image.size, max_pixels))
        return to_picture(_upright(image), max_pixels)


def _upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Pillow's `exif_transpose` fails on some cameras' tags."""
    image.load()  # This turns a TIFF, and drops its tag.
    turn = _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


@contextmanager
def open_image(source: Path | bytes, what: str) -> Iterator[Image.Image]:
    """Open an image without decoding it. Raise InputError if decoding fails in the block."""
    name = f"The {what} {source}" if isinstance(source, Path) else f"The {what}"
    too_large = InputError(
        f"{name} has more than {MAX_SOURCE_PIXELS:,} pixels.", "Scale it down and try again."
    )
    try:
        file: BinaryIO = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
    except OSError as cause:
        raise InputError(f"{name} can't be read: {cause.strerror}.", "Check the path.") from cause
    try:
        with file, warnings.catch_warnings(action="ignore"):
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_SOURCE_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError as cause:
        raise too_large from cause
    except UnidentifiedImageError as cause:
        raise InputError(f"{name} is not in a known picture format.", _SAVE_AGAIN) from cause
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as cause:
        raise InputError(f"{name} is damaged: {cause}.", _SAVE_AGAIN) from cause


def to_picture(image: Image.Image, max_pixels: int) -> Picture:
    if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion clips to white.
        image = image.convert("I").point(lambda level: level / 256)
    transparent = image.has_transparency_data
    image = image.convert("RGBA" if transparent else "RGB")
    image = image.resize(fitted_size(*image.size, max_pixels), Image.Resampling.BICUBIC)
    if transparent:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    output = io.BytesIO()
    image.save(output, "PNG", compress_level=1, icc_profile=None)
    return Picture(output.getvalue(), *image.size)
