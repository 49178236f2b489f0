"""Files and `data:` URLs as people send them, against the clean picture."""

import base64
import random
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin
from transformers.image_transforms import convert_to_rgb

from bench.free_engine import ROOT
from mainstay.handler.errors import Invalid
from mainstay.handler.input.images import limits
from tests.handler.input.images.files import data_url, load, picture, png, saved

CLEAN = picture()
GREY = picture("#808080")
NOISE = Image.frombytes("RGB", (65, 64), random.Random(0).randbytes(65 * 64 * 3))
SHARP = {"quality": 100, "subsampling": 0, "lossless": True}


def turned(format, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(Image.fromarray(stored(np.asarray(CLEAN))), format, exif=exif, **SHARP)


def with_alpha(image, mode):
    """The white of a picture as transparent black."""
    pixels = np.array(image.convert("RGBA"))
    pixels[(pixels == 255).all(axis=2)] = 0
    return Image.fromarray(pixels).convert(mode)


def with_palette(format):
    pixels = np.asarray(CLEAN)
    image = Image.fromarray((pixels.sum(axis=2) // 255).astype(np.uint8))
    image.putpalette([0, 0, 0, 255, 0, 0, 0, 0, 0, 0, 255, 0])  # what was white is green, and transparent
    return saved(image, format, transparency=3)


def in_16_bits(image, colour_type):
    rows = np.asarray(image).astype(np.uint16) * 257
    return png(*image.size, b"".join(b"\0" + row.astype(">u2").tobytes() for row in rows), 16, colour_type)


def animated(format):
    return saved(CLEAN, format, save_all=True, append_images=[picture("blue")], **SHARP)


def grey_with_a_transparent_level():
    levels = np.asarray(GREY.convert("L")).astype(np.uint16) * 257
    return saved(Image.fromarray(np.where(levels == 65535, 7, levels).astype(np.uint16)), transparency=7)


def with_text(image, key, text):
    texts = PngImagePlugin.PngInfo()
    texts.add_text(key, text, zip=True)
    return saved(image, pnginfo=texts)


def with_exif_as_text(image, padding=0):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return with_text(image, "Raw profile type exif", f"\nexif\n0\n{exif.tobytes().hex()}{'00' * padding}\n")


FILES = {
    **{format: (saved(CLEAN, format, **SHARP), CLEAN) for format in ("PNG", "JPEG", "WEBP", "GIF")},
    **{f"animated {format}": (animated(format), CLEAN) for format in ("PNG", "MPO", "WEBP", "GIF")},
    **{f"turned {format}": (turned(format, 6, np.rot90), CLEAN) for format in ("PNG", "JPEG", "WEBP")},
    **{f"alpha {format}": (saved(with_alpha(CLEAN, "RGBA"), format, **SHARP), CLEAN) for format in ("PNG", "WEBP")},
    **{f"palette {format}": (with_palette(format), CLEAN) for format in ("PNG", "GIF")},
    "mirrored": (turned("JPEG", 2, np.fliplr), CLEAN),
    "upside down": (turned("JPEG", 3, lambda pixels: pixels[::-1, ::-1]), CLEAN),
    "damaged EXIF": (saved(CLEAN, "JPEG", exif=b"Exif\0\0nonsense", **SHARP), CLEAN),
    "EXIF as text": (with_exif_as_text(CLEAN.rotate(90, expand=True), padding=65_000), CLEAN),
    "EXIF as text that is too long to read": (with_exif_as_text(CLEAN, padding=200_000), CLEAN),
    "long XMP": (with_text(CLEAN, "Raw profile type xmp", "0" * 3_000_000), CLEAN),
    "progressive": (saved(CLEAN, "JPEG", progressive=True, **SHARP), CLEAN),
    "CMYK": (saved(CLEAN.convert("CMYK"), "JPEG", **SHARP), CLEAN),
    "grey": (saved(GREY.convert("L"), "JPEG", **SHARP), GREY),
    "grey with alpha": (saved(with_alpha(GREY, "LA")), GREY),
    "1 bit": (saved(picture("black").convert("1")), picture("black")),
    "16-bit grey": (in_16_bits(GREY.convert("L"), 0), GREY),
    "16-bit grey, transparent": (grey_with_a_transparent_level(), GREY),
    "16-bit colour": (in_16_bits(CLEAN, 2), CLEAN),
    "16-bit alpha": (in_16_bits(with_alpha(CLEAN, "RGBA"), 6), CLEAN),
    "bytes after the end": (saved(CLEAN, "JPEG", **SHARP) + b"ftypmp42" * 100, CLEAN),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_a_clean_one_gives(name):
    file, clean = FILES[name]
    [image] = load(data_url(file))
    assert (image.mode, image.size, dict(image.getexif())) == ("RGB", clean.size, {})
    tolerance = 2 if file.startswith(b"\xff\xd8") else 0
    assert np.abs(np.asarray(image, int) - np.asarray(clean, int)).max() <= tolerance


def test_partial_transparency_is_blended_as_transformers_blends_it():
    size = (500, 600)  # several strips
    image = Image.frombytes("RGBA", size, random.Random(0).randbytes(4 * size[0] * size[1]))
    [loaded] = load(data_url(saved(image, compress_level=0)))
    assert np.array_equal(loaded, convert_to_rgb(image, return_numpy=True))


def test_a_data_url_is_read_as_people_write_it():
    file = saved(NOISE)
    file += bytes((1 - len(file)) % 3)  # so that it needs padding
    text = base64.b64encode(file).decode()
    urls = [
        f"data:image/jpeg;base64,{text}",
        f"data:;base64,{text.rstrip('=')}",
        f"DATA:application/octet-stream;charset=utf-8;BASE64, {text}",
        f"data:base64,{quote(text, safe='')}",
        "data:image/png;base64," + base64.encodebytes(file).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(file).decode(),
        f"data:image/png,{quote(file)}",
    ]
    assert [image.tobytes() for image in load(*urls)] == [NOISE.tobytes()] * len(urls)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_truncated_file_is_refused(format):
    file = saved(NOISE, format)
    for length in (0, 5, 20, 100, len(file) // 2, len(file) - 100):
        with pytest.raises(Invalid, match=r"image 2 in `inputs` is .*damaged"):
            load(data_url(file), data_url(file[:length]))


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        *(([data_url(saved(CLEAN, format))], "is not a PNG, JPEG") for format in ("BMP", "TIFF", "ICO", "EPS")),
        (["data:image/png;base64,b'iVBORw0KGgo='"], "is not valid base64"),
        (["data:image/png;base64"], "must have the form"),
        ([__file__], "must be a URL"),
        ([f"file://{__file__}"], "must be a URL"),
        ([""], "must be a URL"),
        # These have no pixels, so a refusal for their size comes before any decoding.
        ([data_url(png(8001, 8000))], "Given: 8001 x 8000"),
        ([data_url(png(1, 65_536))], "Given: 1 x 65536"),
        ([data_url(png(60_000, 60_000))], "up to 64000000 pixels"),
        ([data_url(png(8000, 8000))] * 2 + [data_url(png(1, 1))], "image 3 .* past the 128000000 pixels"),
        ([data_url(png(8000, 8000))] * 2, "image 1 .* truncated"),
        ([data_url(saved(CLEAN, "JPEG") + b"\xff\xda" * 500)], "up to 500 JPEG scans"),
        ([data_url(b"\xff\xd8" + b"\xff\xe1\0\x09Exif\0\0x" * 101)], "up to 100 blocks of EXIF"),
        ([data_url(with_text(CLEAN, "Comment", "0" * 8_100_000))], "up to 8000000 bytes in a text"),
        ([data_url(saved(CLEAN))] * 101, "up to 100 images. Given: 101"),
    ],
)
def test_a_refusal_names_its_cause(urls, cause):
    with pytest.raises(Invalid, match=cause):
        load(*urls)


def test_the_manual_states_each_limit():
    page = (ROOT / "docs/vision.md").read_text()
    assert [name for name, value in vars(limits).items() if name.isupper() and f" {value:,.0f}" not in page] == []
