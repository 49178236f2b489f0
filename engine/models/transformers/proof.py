"""Proves on a twin that a packed, chunked batch gives the logits of eager transformers.

A model that does not fit this back end usually raises nothing, and only writes wrong text. So none is served unproved.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mainstay.engine.attention.base import PlannedAttention, Span
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels import matmul, selfcheck
from mainstay.engine.kv_cache import storage
from mainstay.engine.kv_cache.spec import KVCacheConfig
from mainstay.engine.layers.base import ForwardBatch
from mainstay.engine.layers.ops import PLAIN
from mainstay.engine.layers.recurrent import NO_SLOT, RecurrentOperators, RecurrentStates, StateMetadata
from mainstay.engine.loader import weights
from mainstay.engine.loader.safetensors import WHOLE, SafetensorsReader
from mainstay.engine.models.base import Model
from mainstay.engine.models.transformers import twin
from mainstay.engine.models.transformers.skeleton import Net
from mainstay.engine.protocol.model_config import ModelConfig, StateShape

# Rounding gives up to about 1e-4 in a deep twin. The subtlest wrong fit that is known gives over 1e-2.
TOLERANCE = 2e-3
# Each sequence's chunk in each step. The first stays within the twin's original length, and the second does not.
_CHUNKS = ((5, 1, 7, 1), (11, 14, 1, 1))
_PAGE_TOKENS = 32
_CPU = Hardware(torch.device("cpu"), torch.float32, custom_kernels=False)


class Proof:
    """A twin's weights, two sequences, and the logits that transformers gives for each of them alone."""

    def __init__(self, net: Net) -> None:
        generator = torch.Generator().manual_seed(0)
        self._tensors = net.state_dict()
        vocabulary = min(twin.SPECIAL_ID, net.config.get_text_config().vocab_size)
        self._sequences = [torch.randint(vocabulary, (sum(sizes),), generator=generator) for sizes in _CHUNKS]
        with torch.inference_mode():
            logits = [net(input_ids=ids[None], use_cache=False).logits[0] for ids in self._sequences]
        self._expected = torch.cat(logits)

    def error(self, config: ModelConfig, world_size: int) -> float:
        """Return how far off our logits are for the twin, which has been traced for this many ranks."""
        meeting = _Meeting(world_size)
        models = [self._load(config, TensorParallelRank(rank, world_size)) for rank in range(world_size)]

        def run(model: Model) -> Tensor:
            try:
                return self._logits(model, _ThreadGroup(meeting, model.rank.rank))
            except Exception:
                meeting.barrier.abort()
                raise

        with ThreadPoolExecutor(world_size) as threads:
            logits = torch.cat(list(threads.map(run, models)), -1)
        return selfcheck.distance(logits[:, : self._expected.shape[1]], self._expected)

    def _load(self, config: ModelConfig, rank: TensorParallelRank) -> Model:
        model = weights.build(config, rank)
        return weights.to_device(model, weights.read(model, _InMemory(self._tensors)), _CPU, pack=matmul.plain)

    @torch.inference_mode()
    def _logits(self, model: Model, group: TensorParallelGroup) -> Tensor:
        """Return the logits of the first sequence's tokens, and then of the second's."""
        cache_config = KVCacheConfig(model.cache_specs("float32"), pages=len(_CHUNKS), page_tokens=_PAGE_TOKENS)
        attention = ReferenceAttention(storage.KVCache(cache_config, storage.allocate(cache_config, _CPU.device)), _CPU)
        states = {
            index: torch.full((1 + len(_CHUNKS), *shape.shape), torch.nan)
            for index, shape in enumerate(model.config.cache_shapes)
            if isinstance(shape, StateShape)
        }
        long_rope_after = model.config.long_rope_after
        spans_by_sequence = [
            [
                Span(end - size, end, [page], use_long_rope=bool(long_rope_after and sum(sizes) > long_rope_after))
                for size, end in zip(sizes, accumulate(sizes), strict=True)
            ]
            for page, sizes in enumerate(_CHUNKS)
        ]
        steps = []
        for spans in map(list, zip(*spans_by_sequence, strict=True)):
            hidden = model.forward(self._batch(spans, attention, states, group))
            steps.append(model.logits(hidden).split([span.size for span in spans]))
        return torch.cat([chunk for chunks in zip(*steps, strict=True) for chunk in chunks])

    def _batch(
        self, spans: list[Span], attention: ReferenceAttention, states: dict[int, Tensor], group: TensorParallelGroup
    ) -> ForwardBatch:
        planned = PlannedAttention(attention, attention.plan(spans))
        slots = [1 + span.pages[0] for span in spans]
        metadata = StateMetadata(
            starts=torch.tensor([0, *accumulate(span.size for span in spans)]),
            sources=torch.tensor([slot if span.start else NO_SLOT for slot, span in zip(slots, spans, strict=True)]),
            targets=torch.tensor([slot for slot, span in zip(slots, spans, strict=True) for _ in range(span.size)]),
        )
        return ForwardBatch(
            input_ids=torch.cat([ids[span.start : span.end] for ids, span in zip(self._sequences, spans, strict=True)]),
            positions=torch.cat([torch.arange(span.start, span.end) for span in spans]),
            use_long_rope=torch.tensor([span.use_long_rope for span in spans for _ in range(span.size)]),
            output_indices=None,
            attention_of=lambda layer: planned,
            ops=PLAIN,
            group=group,
            on_layer=lambda: None,
            states=RecurrentStates(states, metadata, RecurrentOperators()),
        )


class _InMemory(SafetensorsReader):
    """A checkpoint of these tensors."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__([])
        self._files = dict.fromkeys(tensors, "")
        self._tensors = tensors

    def shape(self, name: str) -> list[int]:
        return list(self._tensors[name].shape)

    def take(self, name: str, *shape: int, part: Any = WHOLE, dtypes: Any = ()) -> Tensor:
        return self._tensors[name][part if shape else ...].contiguous()


class _Meeting:
    """Where the threads that stand for ranks exchange their tensors."""

    def __init__(self, world_size: int) -> None:
        self.barrier = threading.Barrier(world_size)
        self.tensors = [torch.empty(0)] * world_size


class _ThreadGroup(TensorParallelGroup):
    def __init__(self, meeting: _Meeting, rank: int) -> None:
        self._meeting = meeting
        self._rank = rank

    def all_reduce(self, tensor: Tensor) -> Tensor:
        meeting = self._meeting
        meeting.tensors[self._rank] = tensor
        meeting.barrier.wait()
        total = torch.stack(meeting.tensors).sum(0)
        meeting.barrier.wait()
        return total
