"""Tensor parallelism: attention is split by whole heads, the MLP by its width, and the vocabulary by token ids."""

from typing import NamedTuple

import structlog
from msgspec import structs

from mainstay.engine.checkpoint.footprint import bytes_per_weight
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import AttentionShape, ModelConfig, Quantization, StateShape, WeightBytes

log = structlog.get_logger(target="engine")

TABLES = ("embedding", "lm_head", "other_tables")  # the kinds of block that are split by token id


class TensorParallelRank(NamedTuple):
    """One of the `world_size` processes that a model is split over."""

    rank: int = 0
    world_size: int = 1

    def shard(self, units: int, unit_size: int = 1) -> slice:
        """Return this rank's part of a dimension. With more ranks than units, neighbours hold the same unit."""
        units_per_rank = -(-units // self.world_size)
        first = self.rank * units_per_rank if units >= self.world_size else self.rank * units // self.world_size
        return slice(min(first, units) * unit_size, min(first + units_per_rank, units) * unit_size)


def local(config: ModelConfig, world_size: int) -> ModelConfig:
    """Return the config with the sizes that one rank sees."""
    return structs.replace(
        config,
        heads=max(config.heads // world_size, 1),
        kv_heads=max(config.kv_heads // world_size, 1),
        mlp_size=config.mlp_size // world_size,
        vocab_size=-(-config.vocab_size // world_size),
        cached_layers=config.rank_layers
        or tuple(_local_shape(each, config, world_size) for each in config.cached_layers),
        block_bytes={block: _local_bytes(block, config, world_size) for block in config.block_bytes},
    )


def _ranks_sharing(block: str, config: ModelConfig, world_size: int) -> int:
    """Return over how many ranks a kind of block is split. Each rank holds the whole of one that cannot be."""
    units = config.block_units.get(block)
    is_split = block in TABLES or (units is not None and units % world_size == 0)
    return world_size if is_split else 1


def _local_bytes(block: str, config: ModelConfig, world_size: int) -> WeightBytes:
    ranks = _ranks_sharing(block, config, world_size)
    whole = config.block_bytes[block]
    return WeightBytes(whole.quantized_bytes // ranks, whole.values // ranks)


def _local_shape(
    shape: AttentionShape | StateShape, config: ModelConfig, world_size: int
) -> AttentionShape | StateShape:
    if isinstance(shape, AttentionShape):
        ranks = _ranks_sharing("attention", config, world_size)
        return structs.replace(shape, heads=shape.heads // ranks, kv_heads=max(shape.kv_heads // ranks, 1))
    ranks = max(_ranks_sharing(block, config, world_size) for block in ("delta_net", "mamba2"))
    sizes = list(shape.shape)
    sizes[-1 if shape.operator == "causal_conv" else 0] //= ranks
    return structs.replace(shape, shape=tuple(sizes))


def weight_bytes(
    config: ModelConfig, value_bytes: int, vocabulary_tables: int = 2, quantization: Quantization | None = None
) -> int:
    """Return the memory that a model's weights take. The `vocabulary_tables` are the embedding and the LM head.

    For one rank's config it is that of rank 0, which alone holds a vision tower.
    """
    return _text_bytes(config, value_bytes, vocabulary_tables, quantization) + _tower_bytes(config, value_bytes)


def _tower_bytes(config: ModelConfig, value_bytes: int) -> int:
    return config.vision.weights * value_bytes if config.vision else 0


def _text_bytes(
    config: ModelConfig, value_bytes: int, vocabulary_tables: int, quantization: Quantization | None
) -> int:
    if not config.is_native:
        blocks = list(config.block_bytes.values())
        if vocabulary_tables == 2 and "lm_head" not in config.block_bytes:
            blocks.append(config.block_bytes.get("embedding", WeightBytes()))
        return sum(block.quantized_bytes + block.values * value_bytes for block in blocks)
    table_weights = vocabulary_tables * config.vocab_size * config.hidden_size
    if not quantization:
        return (config.layers * config.layer_weights + table_weights) * value_bytes

    def matrix_bytes(weights: int, inputs: int, quantized_share: float) -> float:
        quantized_bytes = bytes_per_weight(quantization.bits, quantization.group, inputs)
        return weights * (quantized_share * quantized_bytes + (1 - quantized_share) * value_bytes)

    attention_width = config.heads * config.head_size
    o_proj_weights = config.hidden_size * attention_width
    down_proj_weights = config.hidden_size * config.mlp_size
    other_weights = config.layer_weights - o_proj_weights - down_proj_weights
    layer_bytes = (
        matrix_bytes(other_weights, config.hidden_size, quantization.layer_share)
        + matrix_bytes(o_proj_weights, attention_width, quantization.layer_share)
        + matrix_bytes(down_proj_weights, config.mlp_size, quantization.layer_share)
    )
    table_bytes = matrix_bytes(table_weights, config.hidden_size, quantization.table_share)
    return round(config.layers * layer_bytes + table_bytes)


def host_bytes(config: ModelConfig, world_size: int, value_bytes: int, quantization: Quantization | None) -> int:
    """Return what all ranks' weights take together on a CPU. There even a tied LM head is a packed copy."""
    text_bytes = _text_bytes(local(config, world_size), value_bytes, vocabulary_tables=2, quantization=quantization)
    return world_size * text_bytes + _tower_bytes(config, value_bytes)


def can_split(config: ModelConfig, world_size: int) -> bool:
    keeps_kv_heads_whole = config.kv_heads % world_size == 0 or world_size % config.kv_heads == 0
    return keeps_kv_heads_whole and config.heads % world_size == 0 and config.mlp_size % world_size == 0


def count_ranks(config: ModelConfig, asked: int | None, gpus: int) -> int:
    """Return the world size: the one that was asked for, or else the largest that the model and the GPUs allow."""
    possible = [size for size in range(1, config.heads + 1) if can_split(config, size)]
    if asked is None:
        world_size = max(size for size in possible if size <= max(gpus, 1))
        if world_size < gpus:
            log.warning("The model cannot be split over all the GPUs", gpus=gpus, shards=world_size)
        return world_size
    if 0 < gpus < asked:
        raise StartError(f"--num-shard (or SM_NUM_GPUS) is {asked}, but only {gpus} of the GPUs can be seen")
    if asked not in possible:
        kv_heads_and_mlp = f", {config.kv_heads} KV heads and an MLP of {config.mlp_size}"
        if not config.is_native:
            kv_heads_and_mlp = f" and {config.kv_heads} KV heads"
        raise StartError(
            f"--num-shard (or SM_NUM_GPUS) is {asked}, but {config.heads} heads{kv_heads_and_mlp}"
            f" can be split only {', '.join(map(str, possible))} ways"
        )
    return asked
