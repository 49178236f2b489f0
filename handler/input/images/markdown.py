"""TGI's images in a raw prompt: `![](URL)`, with nothing between the square brackets."""

import re
from itertools import islice

from mainstay.handler.errors import Invalid
from mainstay.handler.input.images import limits
from mainstay.handler.input.images.source import ImageSource

_IMAGE = re.compile(r"!\[\]\(([^)]*)\)")


def extract_images(
    prompt: str | list[int], placeholder: str, param: str
) -> tuple[str | list[int], tuple[ImageSource, ...]]:
    """Return a prompt with a placeholder for each image, and the images. With no `placeholder`, they are text."""
    if not placeholder or not isinstance(prompt, str):
        return prompt, ()
    end = prompt.rfind(")") + 1  # past it, each opening would be followed to the prompt's end in vain
    matches = list(islice(_IMAGE.finditer(prompt, 0, end), limits.MAX_IMAGES + 1))
    if len(matches) > limits.MAX_IMAGES:
        raise Invalid(f"`{param}` takes up to {limits.MAX_IMAGES} images", param)
    sources = tuple(ImageSource(match[1].strip(), param, number) for number, match in enumerate(matches, 1))
    text = _IMAGE.sub(lambda _: placeholder, prompt[:end]) + prompt[end:]
    if text.count(placeholder) > len(sources):
        raise Invalid(f"`{param}` has a `{placeholder}` with no image: write ![](URL) in its place", param)
    return text, sources
