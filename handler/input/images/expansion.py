"""Gives each image of a prompt its tokens, as the model's processor would, from the image's size alone."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, islice
from typing import NamedTuple

from mainstay.engine.protocol.prompt_image import Runs
from mainstay.engine.protocol.vision.base import Family, ImageLayout
from mainstay.handler.errors import Invalid
from mainstay.handler.input.control_tokens import ControlSpans, Span
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.tokenizer import Tokenizer

# To a model that never sees, Markdown is text. One that could see would seem to answer about the image.
_INLINE_IMAGE = "![](data:image/"


class Expanded(NamedTuple):
    """A request whose prompt has each image's text in the place of its marker."""

    request: GenerateRequest
    layouts: Sequence[ImageLayout] = ()
    text_before: int = 0  # the characters before all that belongs to the first image

    @property
    def image_tokens(self) -> int:
        return sum(layout.tokens for layout in self.layouts)


def expand(request: GenerateRequest, tokenizer: Tokenizer) -> Expanded:
    """Return the request as it is to be tokenized. The text is expanded, since it may merge with its neighbours."""
    field = request.prompt_field
    text = request.prompt
    reason = tokenizer.model_info.no_images_reason
    if reason and field == "inputs" and isinstance(text, str) and _INLINE_IMAGE in text:
        raise Invalid(f"`{field}` has an image, but the model is served without: {reason}", field)
    family = tokenizer.model_info.image_family
    if not (family and request.images):
        return Expanded(request)
    assert isinstance(text, str)
    markers = _markers(text, request.controls, family.marker)
    if len(markers) != len(request.images):
        raise _unpaired(family.marker, field, f"{len(markers)} for {len(request.images)} images")
    layouts = [_layout(family, image.size, field, number) for number, image in enumerate(request.images, 1)]

    parts = []
    done = 0
    for (start, end), layout in zip(markers, layouts, strict=True):
        parts += [text[done:start], layout.text]
        done = end
    controls = request.controls and _moved_controls(request.controls, markers, layouts, tokenizer)
    expanded = replace(request, prompt="".join([*parts, text[done:]]), controls=controls)
    opening = family.placeholder.partition(family.marker)[0]
    return Expanded(expanded, layouts, len(parts[0].removesuffix(opening)))


def check_truncation(expanded: Expanded, tokenizer: Tokenizer, should_abort: Callable[[], bool]) -> None:
    """Refuse a truncation that would take more than the text before the first image."""
    request = expanded.request
    if not (expanded.layouts and request.truncate):
        return
    text = request.prompt
    assert isinstance(text, str)
    controls = request.controls
    controls_before = controls and controls.before(expanded.text_before)
    whole = tokenizer.encode(text, request.add_special_tokens, None, should_abort, controls)
    before = tokenizer.encode(text[: expanded.text_before], False, None, should_abort, controls_before)
    least = len(whole) - len(before)
    if request.truncate < least:
        field = request.truncate_field
        raise Invalid(f"`{field}` would cut an image, so it must be >= {least}. Given: {request.truncate}", field)


def find_runs(expanded: Expanded, ids: list[int], family: Family | None) -> list[Runs]:
    """Return where each image's tokens are. Refuse any such token, or any marker, that belongs to no image."""
    if family is None:
        return []
    field = expanded.request.prompt_field
    if (found := ids.count(family.image_id)) != expanded.image_tokens:
        raise _unpaired(family.image_token, field, f"{found - expanded.image_tokens} with no image")
    if not expanded.layouts:
        prompt = expanded.request.prompt
        if isinstance(prompt, str) and (markers := _markers(prompt, expanded.request.controls, family.marker)):
            raise _unpaired(family.marker, field, f"{len(markers)} with no image")
        return []
    positions = (position for position, id in enumerate(ids) if id == family.image_id)
    return [_as_runs(list(islice(positions, layout.tokens))) for layout in expanded.layouts]


def _markers(text: str, controls: ControlSpans | None, marker: str) -> list[Span]:
    """Return where a prompt has the marker as a token. In a chat, a caller's text may spell it and stay text."""
    if controls is not None:
        return [(start, end) for start, end in controls.real if text[start:end] == marker]
    ends = accumulate(len(part) + len(marker) for part in text.split(marker)[:-1])
    return [(end - len(marker), end) for end in ends]


def _layout(family: Family, size: tuple[int, int], field: str, number: int) -> ImageLayout:
    width, height = size
    try:
        return family.layout(width, height)
    except ValueError as rule:
        raise Invalid(f"image {number} of `{field}` is too narrow: {rule}. Given: {width}x{height}", field) from rule


def _moved_controls(
    controls: ControlSpans, markers: list[Span], layouts: list[ImageLayout], tokenizer: Tokenizer
) -> ControlSpans:
    """Return where the expanded prompt has real control tokens: those that it had, and those of each image's text."""
    real: list[Span] = []
    shift = 0
    for start, end in controls.real:
        index = bisect_left(markers, (start, end))
        if markers[index : index + 1] != [(start, end)]:
            real.append((start + shift, end + shift))
            continue
        text = layouts[index].text
        _, own = tokenizer.control_tokens.unmark_prompt(text)
        real += ((start + shift + own_start, start + shift + own_end) for own_start, own_end in own.real)
        shift += len(text) - (end - start)
    return controls._replace(real=real)


def _as_runs(positions: list[int]) -> Runs:
    neighbours = groupby(enumerate(positions), key=lambda pair: pair[1] - pair[0])
    runs = ([position for _, position in run] for _, run in neighbours)
    return tuple((run[0], run[-1] + 1) for run in runs)


def _unpaired(token: str, field: str, given: str) -> Invalid:
    return Invalid(f"`{field}` may have `{token}` only in the place of an image. Given: {given}", field)
