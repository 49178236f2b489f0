"""Each family's count of an image's tokens, at published sizes, against transformers' own arithmetic."""

import random

import numpy as np
import pytest
from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4
from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics3
from transformers.models.pixtral import image_processing_pil_pixtral as pixtral
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

from mainstay.engine.protocol.vision import Gemma4, Idefics3, Mistral3, Qwen

_rng = random.Random(0)
SIZES = [(round(2 ** _rng.uniform(0, 14)), round(2 ** _rng.uniform(0, 14))) for _ in range(3000)]
SIZES += [(1920, 1080), (4032, 3024), (3024, 4032), (512, 512), (2047, 2048), (2048, 2047), (65535, 1), (1, 65535)]
TOKEN = (0, "@", 0)


def blank(width, height):
    return np.broadcast_to(np.uint8(0), (3, height, width))


def assert_same(family, resized, tokens):
    """`resized` gives transformers' height and width, and `tokens` the count for those, which is 0 where it fails."""
    for width, height in SIZES:
        try:
            size = resized(width, height)[::-1]
        except ValueError:
            size = (0, 0)
        if expected := tokens(*size):
            layout = family.layout(width, height)
            assert (layout.size, layout.tokens, layout.text.count("@")) == (size, expected, expected), (width, height)
        else:
            with pytest.raises(ValueError, match="one side may be at most"):
                family.layout(width, height)


@pytest.mark.parametrize(("patch", "least", "most"), [(14, 3136, 12845056), (16, 65536, 16777216), (16, 65536, 10**6)])
def test_qwen(patch, least, most):
    assert_same(
        Qwen(*TOKEN, "<", ">", patch, 2, least, most),
        lambda width, height: qwen.smart_resize(height, width, 2 * patch, least, most),
        lambda width, height: width * height // (2 * patch) ** 2,
    )


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_gemma4(budget):
    assert_same(
        Gemma4(*TOKEN, "<", ">", 16, 3, budget, two_way=True),
        lambda width, height: gemma4.get_aspect_ratio_preserving_size(height, width, 16, budget * 9, 3),
        lambda width, height: width * height // 48**2,
    )


def test_mistral3():
    assert_same(
        Mistral3(*TOKEN, 14, 2, 1540),
        lambda width, height: pixtral.get_resize_output_image_size(blank(width, height), 1540, 28, "channels_first"),
        lambda width, height: width * height // 28**2,
    )


@pytest.mark.parametrize(("crop", "longest"), [(512, 2048), (384, 1536), (364, 1456), (512, 512), (512, 5000)])
def test_idefics3(crop, longest):
    processor = idefics3.Idefics3ImageProcessorPil()
    processor.resize = lambda image, size, resample: blank(size.width, size.height)

    def tokens(width, height):
        stretched = processor.resize_for_vision_encoder(blank(width, height), crop)
        return stretched.size and 64 * len(processor.split_images(stretched, {"longest_edge": crop})[0])

    assert_same(
        Idefics3(*TOKEN, 16, crop, 64, longest, splits=True),
        lambda width, height: idefics3.get_resize_output_image_size(blank(width, height), longest),
        tokens,
    )
