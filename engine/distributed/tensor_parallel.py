"""How a model is divided among ranks: attention by whole heads, the MLP by its width, the vocabulary by ids."""

from typing import NamedTuple

import structlog
from msgspec import structs

from mainstay.engine.checkpoint.footprint import bytes_per_weight
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig, Quantization

log = structlog.get_logger(target="engine")


class TensorParallelRank(NamedTuple):
    rank: int = 0
    ranks: int = 1

    def of(self, units: int, unit_size: int = 1) -> slice:
        """This rank's part. With more ranks than units, neighbours hold the same one."""
        each = -(-units // self.ranks)
        first = self.rank * each if units >= self.ranks else self.rank * units // self.ranks
        return slice(min(first, units) * unit_size, min(first + each, units) * unit_size)


def local(shape: ModelConfig, ranks: int) -> ModelConfig:
    """The model as one rank sees it."""
    return structs.replace(
        shape,
        heads=shape.heads // ranks,
        kv_heads=max(shape.kv_heads // ranks, 1),
        mlp_size=shape.mlp_size // ranks,
        vocab_size=-(-shape.vocab_size // ranks),
    )


def weight_bytes(
    shape: ModelConfig, value_bytes: int, vocabulary_tables: int = 2, quantization: Quantization | None = None
) -> int:
    tables = vocabulary_tables * shape.vocab_size * shape.hidden_size
    if not quantization:
        return (shape.layers * shape.layer_weights + tables) * value_bytes

    def matrices(weights: int, inputs: int, share: float) -> float:
        quantized = bytes_per_weight(quantization.bits, quantization.group, inputs)
        return weights * (share * quantized + (1 - share) * value_bytes)

    hidden, attended, mlp = shape.hidden_size, shape.heads * shape.head_size, shape.mlp_size
    by_inputs = (
        (shape.layer_weights - hidden * (attended + mlp), hidden),
        (hidden * attended, attended),
        (hidden * mlp, mlp),
    )
    layer = sum(matrices(*each, quantization.layer_share) for each in by_inputs)
    return round(shape.layers * layer + matrices(tables, hidden, quantization.table_share))


def host_bytes(shape: ModelConfig, ranks: int, value_bytes: int, quantization: Quantization | None) -> int:
    """Return what all ranks' weights take together. On a CPU a tied head is packed, and so a copy of the embedding."""
    return ranks * weight_bytes(local(shape, ranks), value_bytes, 2, quantization)


def can_split(shape: ModelConfig, ranks: int) -> bool:
    whole_groups = shape.kv_heads % ranks == 0 or ranks % shape.kv_heads == 0
    return whole_groups and shape.heads % ranks == 0 and shape.mlp_size % ranks == 0


def count_ranks(shape: ModelConfig, asked: int | None, gpus: int) -> int:
    possible = [ranks for ranks in range(1, shape.heads + 1) if can_split(shape, ranks)]
    if asked is None:
        ranks = max(each for each in possible if each <= max(gpus, 1))
        if ranks < gpus:
            log.warning("The model cannot be split over all the GPUs", gpus=gpus, shards=ranks)
        return ranks
    if 0 < gpus < asked:
        raise StartError(f"--num-shard (or SM_NUM_GPUS) is {asked}, but only {gpus} of the GPUs can be seen")
    if asked not in possible:
        raise StartError(
            f"--num-shard (or SM_NUM_GPUS) is {asked}, but {shape.heads} heads, {shape.kv_heads} KV heads and an MLP"
            f" of {shape.mlp_size} can be split only {', '.join(map(str, possible))} ways"
        )
    return asked
