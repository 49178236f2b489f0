"""The images of one step: which rows of the batch they fill, and with what features and positions."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from mainstay.engine.attention.base import Span
from mainstay.engine.attention.two_way import Block
from mainstay.engine.core.sequence import ScheduledChunk
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.layers.base import ImageRows
from mainstay.engine.protocol.prompt_image import PromptImage

Position = tuple[int, int, int]  # under M-RoPE: time, row and column


class ImagePlan(NamedTuple):
    """What every rank is told of a step's images. The features follow by a broadcast."""

    rows: list[int]  # of the batch
    width: int  # of a row of features
    blocks: list[Block]  # the images whose tokens attend to each other both ways
    positions: dict[int, Position]  # by row, for all of each chunk that has an image under M-RoPE


def rope_offset(images: Sequence[PromptImage], position: int) -> int:
    """Return what RoPE adds to the position of a text token. M-RoPE goes on from an image's highest, plus one."""
    passed = (image for image in images if image.columns and image.end <= position)
    return sum(max(image.columns, image.tokens // image.columns) - image.tokens for image in passed)


def plan(chunks: Iterable[ScheduledChunk]) -> tuple[ImagePlan | None, list[Tensor]]:
    """Return the plan and the features of chunks that lie end to end with their drafts, if they have any image."""
    rows: list[int] = []
    blocks = []
    positions: dict[int, Position] = {}
    features = []
    first_row = 0
    for sequence, start, end in chunks:
        images = [image for image in sequence.request.images if image.start < end and start < image.end]
        shift = first_row - start  # from a position to its row
        for image in images:
            for tokens, own_rows in _overlaps(image, start, end):
                rows += range(tokens.start + shift, tokens.stop + shift)
                features.append(cast(Tensor, sequence.features[image.digest])[own_rows])
            if image.two_way:
                assert start <= image.start
                assert image.end <= end
                blocks.append(Block(image.start + shift, image.tokens))
        if any(image.columns for image in images):
            positions.update(enumerate(_grid_positions(sequence.request.images, start, end), first_row))
        first_row += end - start + len(sequence.draft_tokens)
    return ImagePlan(rows, features[0].shape[1], blocks, positions) if rows else None, features


def rows_on_device(
    plan: ImagePlan, features: list[Tensor], hardware: Hardware, group: TensorParallelGroup
) -> ImageRows:
    """Return the model's input. Only rank 0 has the `features`."""
    if features:
        values = upload(torch.cat(features), hardware.device, hardware.activations)
    else:
        values = torch.empty(len(plan.rows), plan.width, dtype=hardware.activations, device=hardware.device)
    group.broadcast(values)
    return ImageRows(upload(plan.rows, hardware.device, torch.int64), values)


def rope_positions(spans: list[Span], plan: ImagePlan | None) -> list[int] | list[tuple[int, ...]]:
    """Return the positions by which a batch's tokens are rotated."""
    plain = [position + span.rope_offset for span in spans for position in range(span.start, span.end)]
    return three_positions(plan, plain) if plan and plan.positions else plain


def three_positions(plan: ImagePlan, plain: list[int]) -> list[tuple[int, ...]]:
    """Return M-RoPE's positions of a batch, as [3, tokens]. For text, all three are the plain one."""
    positions = (plan.positions.get(row) or (position,) * 3 for row, position in enumerate(plain))
    return list(zip(*positions, strict=True))


def _overlaps(image: PromptImage, start: int, end: int) -> Iterable[tuple[range, slice]]:
    """Yield the positions that each of an image's runs has in a chunk, with their rows among its features."""
    first_feature = 0
    for run_start, run_end in image.runs:
        if tokens := range(max(run_start, start), min(run_end, end)):
            skipped = first_feature + tokens.start - run_start
            yield tokens, slice(skipped, skipped + len(tokens))
        first_feature += run_end - run_start


def _grid_positions(images: Sequence[PromptImage], start: int, end: int) -> list[Position]:
    positions: list[Position] = []

    def add_text(until: int) -> None:
        first = start + len(positions)
        offset = rope_offset(images, first)
        positions.extend((position, position, position) for position in range(first + offset, until + offset))

    for image in images:
        if tokens := range(max(image.start, start), min(image.end, end)):
            add_text(until=tokens.start)
            corner = image.start + rope_offset(images, image.start)
            cells = (divmod(token - image.start, image.columns) for token in tokens)
            positions += ((corner, corner + row, corner + column) for row, column in cells)
    add_text(until=end)
    return positions
