"""What the fetch process has found out about a model, for every rank to build it by."""

import msgspec


class Layout(msgspec.Struct, frozen=True):
    """What a trace of one rank's forward pass shows."""

    cache_indices: tuple[int, ...]  # for each attention or recurrent call, in their order
    unused: tuple[str, ...]  # the modules that text never reaches, such as a vision tower
    logit_scale: float
    logit_cap: float  # the soft cap on the scaled logits; 0 is none
    waits_for_device: bool  # the model's own code reads a value on the host, so no CUDA graph can hold it


class Options(msgspec.Struct, frozen=True):
    """The `options` of a fitted model's `ModelConfig`."""

    config_json: str
    layout: Layout
    split_blocks: tuple[str, ...]  # the kinds of block that are split over the ranks
