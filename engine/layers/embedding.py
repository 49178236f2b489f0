"""The token embedding and the LM head, each split over the ranks by token ids."""

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels.cpu.matmul import CpuMatmul
from mainstay.engine.kernels.matmul import Packer, tensors_of
from mainstay.engine.layers import ops
from mainstay.engine.layers.base import BatchAdapters, ForwardBatch, Module
from mainstay.engine.layers.linear import Linear, SavedPart
from mainstay.engine.loader.safetensors import CheckpointReader
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.quantization.weight import Codes, Weight, fuse

EMBEDDING = "model.embed_tokens"
LM_HEAD = "lm_head"


class VocabParallelEmbedding(Module):
    """Looks up the batch's tokens. Each rank gives zeros for the ids of the others, and the results are summed."""

    weight: Weight
    path = EMBEDDING

    def __init__(self, config: ModelConfig, rank: TensorParallelRank, scale: float = 1.0) -> None:
        self.scale = scale
        self._config = config
        self._rank = rank

    def __call__(self, batch: ForwardBatch) -> Tensor:
        if self._rank.world_size == 1:
            return self._look_up(batch.input_ids, batch)
        rows = batch.input_ids - self._rank.rank * len(self.weight)
        own_rows = rows.clamp(0, len(self.weight) - 1)
        is_foreign = own_rows != rows
        embedded = self._look_up(own_rows, batch).masked_fill_(is_foreign[:, None], 0)
        return batch.group.all_reduce(embedded)

    def read(self, checkpoint: CheckpointReader) -> None:
        # Of two tied tables, either may be the one that was saved.
        only_head_is_saved = f"{LM_HEAD}.weight" in checkpoint and f"{EMBEDDING}.weight" not in checkpoint
        name = LM_HEAD if self._config.tied_embeddings and only_head_is_saved else EMBEDDING
        self.weight = _read_table(checkpoint, name, self._config, self._rank)

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        self._activations = hardware.activations
        self.weight = self.weight.to(hardware.device)
        if hardware.is_gpu and isinstance(self.weight, Tensor):  # on a CPU it stays as saved
            self.weight = self.weight.to(hardware.dtype)

    def own_tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.weight)

    def saved_part(self) -> SavedPart:
        """Return this rank's part as peft sees it, with the vocabulary as the inputs."""
        config = self._config
        ids = _own_ids(config, self._rank)
        return SavedPart(self.path, config.hidden_size, config.vocab_size, torch.arange(config.hidden_size), ids)

    def unscaled(self, rows: Tensor) -> Tensor:
        return self.weight[rows] if isinstance(self.weight, Tensor) else self.weight.dequantize(rows)

    def _look_up(self, rows: Tensor, batch: ForwardBatch) -> Tensor:
        embedded = self.unscaled(rows).to(self._activations)
        if self.scale != 1:
            embedded = embedded * self.scale
        return batch.adapters.adapt_embedding(self, batch.input_ids, embedded) if batch.adapters else embedded


class ParallelLMHead(Linear):
    """Gives the logits of this rank's part of the vocabulary."""

    path = LM_HEAD

    def __init__(
        self, config: ModelConfig, rank: TensorParallelRank, embedding: VocabParallelEmbedding, soft_cap: float = 0.0
    ) -> None:
        super().__init__()
        self.soft_cap = soft_cap  # 0 is none
        self._config = config
        self._rank = rank
        self._embedding = embedding

    def __call__(self, hidden: Tensor, adapters: BatchAdapters | None = None) -> Tensor:
        logits = self.product(hidden, adapters)
        return ops.soft_capped(logits.float(), self.soft_cap) if self.soft_cap else logits

    def read(self, checkpoint: CheckpointReader) -> None:
        both_are_saved = f"{LM_HEAD}.weight" in checkpoint and f"{EMBEDDING}.weight" in checkpoint
        if both_are_saved or not self._config.tied_embeddings:
            self.weights = [_read_table(checkpoint, LM_HEAD, self._config, self._rank)]
        if both_are_saved and self._config.tied_embeddings:  # as in every pickle; it need be held only once
            [head] = self.weights
            embedding = _read_table(checkpoint, EMBEDDING, self._config, self._rank)
            if isinstance(head, Tensor) and isinstance(embedding, Tensor) and head.equal(embedding):
                self.weights = []

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        """Pack the head. The embedding must be on the device already, so that a tied head shares its GPU memory."""
        self.weights = self.weights or [self._embedding.weight]
        super().to_device(hardware, pack)
        if isinstance(self.matmul, CpuMatmul):  # an error here goes straight into the logits
            self.matmul = self.matmul.without_int8_inputs()

    def saved_parts(self) -> list[SavedPart]:
        config = self._config
        ids = _own_ids(config, self._rank)
        return [SavedPart(self.path, config.vocab_size, config.hidden_size, ids, torch.arange(config.hidden_size))]


def _own_ids(config: ModelConfig, rank: TensorParallelRank) -> Tensor:
    """Return the token id of each row that `_read_table` gives."""
    padded_rows = -(-config.vocab_size // rank.world_size)
    first = rank.shard(config.vocab_size).start
    return torch.arange(first, first + padded_rows).clamp(max=config.vocab_size - 1)


def _read_table(checkpoint: CheckpointReader, name: str, config: ModelConfig, rank: TensorParallelRank) -> Weight:
    """Return this rank's rows, padded to as many as the others have. Nothing uses the padding's rows or logits."""
    shard = rank.shard(config.vocab_size)
    table = checkpoint.matrix(name, config.vocab_size, config.hidden_size, rows=shard, quantize_at_load=False)
    rows = len(table.codes if isinstance(table, Codes) else table)
    padded_rows = tensor_parallel.local(config, rank.world_size).vocab_size
    if rows < padded_rows:
        table = table[torch.arange(padded_rows).clamp(max=rows - 1), :]
    [weight] = fuse([table])
    return weight
