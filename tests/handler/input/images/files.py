import base64
import struct
import zlib
from io import BytesIO

from PIL import Image

from mainstay.handler.input.images.loader import ImageLoader
from mainstay.handler.input.images.source import ImageSource
from mainstay.handler.input.request import GenerateRequest

LOADER = ImageLoader()


def picture(colour="red"):
    """Blocks of colour that no turn or flip leaves as they are, each as large as a JPEG's."""
    image = Image.new("RGB", (48, 32), "white")
    image.paste(colour, (0, 0, 16, 16))
    image.paste("black", (16, 16, 48, 32))
    return image


def saved(image, format="PNG", **options):
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def png(width, height, rows=b"", depth=8, colour_type=0):
    """A PNG written without Pillow. With no `rows` it has a size and no pixels."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def request_for(*urls):
    sources = tuple(ImageSource(url, "inputs", number) for number, url in enumerate(urls, 1))
    return GenerateRequest(prompt="", prompt_field="inputs", image_sources=sources)


def load(*urls, loader=LOADER, should_abort=lambda: False):
    with loader.loaded([request_for(*urls)], should_abort) as [request]:
        return request.images
