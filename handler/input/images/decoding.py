"""Turns an image file into the picture that a viewer shows: upright, on white, in 8-bit RGB."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from mainstay.handler.errors import RequestError
from mainstay.handler.input.images import limits
from mainstay.handler.input.images.source import ImageSource

# No other decoder of Pillow's sees a caller's bytes. The one for JPEG also reads MPO, which cameras write.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_START_OF_JPEG = b"\xff\xd8"
_START_OF_SCAN = b"\xff\xda"
_START_OF_EXIF = b"Exif\0\0"
_EXIF_AS_TEXT = "Raw profile type exif"  # in a PNG
_LONGEST_EXIF_TEXT = 1 << 18  # all that a JPEG's block holds, in hexadecimal, and room to spare
_STRIP_PIXELS = 1 << 17  # Pillow keeps the GIL while it blends, and so would stall the streams on a whole image

# Pillow's warnings quote a file's metadata, and would go to the log.
warnings.filterwarnings("ignore", module=r"PIL\.")
# By default it refuses a PNG with over 1 MiB of compressed XMP, which an editor's history can fill.
PngImagePlugin.MAX_TEXT_CHUNK = limits.MAX_PNG_METADATA_BYTES


def count_pixels(source: ImageSource, data: bytes) -> int:
    """Return how many pixels a file's header announces, or refuse the file. None of them is decoded."""
    if data.startswith(_START_OF_JPEG):
        _check_jpeg(source, data)
    with _opened(source, data) as image:
        width, height = image.size
    if width * height > limits.MAX_IMAGE_PIXELS or max(width, height) > limits.MAX_IMAGE_SIDE:
        rule = f"can have up to {limits.MAX_IMAGE_PIXELS} pixels, and {limits.MAX_IMAGE_SIDE} on a side"
        raise source.refusal(f"{rule}. Given: {width} x {height}")
    return width * height


def _check_jpeg(source: ImageSource, data: bytes) -> None:
    """Refuse a JPEG that would take far longer to open or to decode than its size shows."""
    if data.count(_START_OF_SCAN) > limits.MAX_JPEG_SCANS:
        raise source.refusal(f"can have up to {limits.MAX_JPEG_SCANS} JPEG scans")
    if data.count(_START_OF_EXIF) > limits.MAX_JPEG_EXIF_BLOCKS:
        raise source.refusal(f"can have up to {limits.MAX_JPEG_EXIF_BLOCKS} blocks of EXIF")


def decode(source: ImageSource, data: bytes) -> Image.Image:
    """Return the picture in a file that `count_pixels` has taken. Of an animation, that is the first frame."""
    with _opened(source, data) as image:
        image.load()
        if len(image.info.get(_EXIF_AS_TEXT, "")) > _LONGEST_EXIF_TEXT:  # a small file's would take seconds to read
            del image.info[_EXIF_AS_TEXT]
        with suppress(Exception):  # a viewer, too, shows a picture whose EXIF is damaged
            ImageOps.exif_transpose(image, in_place=True)
        picture = _on_white(_in_8_bits(image))
    picture.info = {}  # so that nothing turns it again
    return picture


@contextmanager
def _opened(source: ImageSource, data: bytes) -> Iterator[Image.Image]:
    """Open a file, and turn whatever goes wrong in reading it into a refusal. Pillow's own words may quote it."""
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            yield image
    except (RequestError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise source.refusal("is not a PNG, JPEG, WebP or GIF file, or its start is damaged") from None
    except Image.DecompressionBombError:
        raise source.refusal(f"can have up to {limits.MAX_IMAGE_PIXELS} pixels") from None
    except Exception as error:  # Pillow has no one error for a bad file
        if "MAX_TEXT_CHUNK" in str(error):
            raise source.refusal(f"can have up to {limits.MAX_PNG_METADATA_BYTES} bytes in a text or profile") from None
        raise source.refusal("is truncated or damaged") from None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey down. Pillow does so for 16-bit colour, but would clip grey to white."""
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    """Return a copy in RGB. Dropping the alpha would show what it hides, and black text on nothing as all black."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    picture = Image.new("RGB", image.size)
    rows = _STRIP_PIXELS // image.width
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        background = Image.new("RGBA", strip.size, "white")
        picture.paste(Image.alpha_composite(background, strip), (0, top))
    return picture
