"""Finds what memory images take. An image is paused while steps run, so this is on top of a step's."""

import sys
from bisect import bisect_right

import structlog
from PIL import Image

from mainstay.engine.core.image_queue import EncodingFailed
from mainstay.engine.device.hardware import as_memory_error
from mainstay.engine.loader import load
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import Capacity
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.protocol.vision.base import Family
from mainstay.engine.vision import encoding
from mainstay.engine.worker.worker import Worker

log = structlog.get_logger(target="engine")

_SHRINKING = 0.98
_FLOAT32_BYTES = 4


def measure(worker: Worker, config: EngineConfig, step_tokens: int, context_tokens: int) -> int:
    """Encode the largest image that a prompt can have, and return what that took of a GPU, with a step's share."""
    model = worker.model
    vision = config.model_config.vision
    if not (model.tower and vision):
        return 0
    width, height = _largest_size(vision.family, min(config.max_input_tokens or context_tokens, context_tokens))
    inputs = model.tower.process(Image.new("RGB", (width, height), "grey"), is_resized=False)
    worker.release_cached_memory()
    free_before = worker.free_bytes(config.cuda_memory_fraction)
    try:
        with as_memory_error():
            features = encoding.encode(model.tower, inputs, model.hardware, between=lambda: None)
    except MemoryError as error:
        raise StartError(
            f"the weights leave {free_before >> 20} MiB of the {model.hardware.name}, too little to encode an image of"
            f" {width}x{height}: shrink images with --mm-processor-kwargs, or pass --language-model-only"
        ) from error
    except EncodingFailed as error:
        raise StartError(f"{error}; or pass --language-model-only") from error
    tower_bytes = free_before - worker.free_bytes(config.cuda_memory_fraction)
    worker.release_cached_memory()
    two_way_bytes = _two_way_bytes(model.config, vision.family, context_tokens, features.element_size())
    return max(tower_bytes, 0) + 2 * step_tokens * features[0].nbytes + two_way_bytes


def most_tokens(worker: Worker, config: EngineConfig, capacity: Capacity) -> int:
    """Return the tokens of the largest image that a CPU's memory can encode beside the weights and a full KV cache.

    On a GPU a lack of memory fails one request. On a CPU, Linux would kill the engine.
    """
    hardware = worker.model.hardware
    vision = config.model_config.vision
    if hardware.is_gpu or not vision:
        return sys.maxsize
    cache = worker.cache_config
    cache_bytes = config.shards * (cache.pool_pages * cache.page_bytes + cache.state_slots * cache.state_bytes)
    room_bytes = config.memory_bytes - load.host_bytes(config, hardware.dtype.itemsize) - cache_bytes
    sizes = range(1, capacity.max_input_tokens + 1)
    tokens = bisect_right(sizes, room_bytes // hardware.activations.itemsize, key=vision.activations_for)
    if tokens < len(sizes):
        log.warning(
            "The memory is too small for the largest images, which will be refused",
            most_image_tokens=tokens,
            remedy="shrink images with --mm-processor-kwargs, or lower --max-batch-total-tokens",
        )
    return tokens


def _largest_size(family: Family, max_tokens: int) -> tuple[int, int]:
    """Return the family's largest size, or a smaller one if that has fewer tokens and the largest has too many."""
    width, height = family.largest_size()
    fewest_tokens = family.layout(1, 1).tokens
    while family.layout(width, height).tokens > max(max_tokens, fewest_tokens) and min(width, height) > 1:
        width, height = (int(side * _SHRINKING) for side in (width, height))
    return width, height


def _two_way_bytes(config: ModelConfig, family: Family, context_tokens: int, value_bytes: int) -> int:
    """Return what one layer takes to copy an image's context out of its pages, and to mask it."""
    tokens = family.two_way_tokens
    sizes = [0]
    for shape in config.attention_shapes:
        if tokens and family.is_two_way(shape.window):
            context = min(context_tokens, shape.window + tokens) if shape.window else context_tokens
            keys_and_values = 2 * shape.kv_heads * shape.head_size * value_bytes
            sizes.append(context * (keys_and_values + tokens * _FLOAT32_BYTES))
    return max(sizes)
