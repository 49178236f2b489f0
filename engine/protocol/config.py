"""What an engine is told before it starts."""

from typing import NamedTuple

from msgspec import Struct

from mainstay.engine.protocol.adapter import HELD_UNQUANTIZED, Adapter, MergedAdapter
from mainstay.engine.protocol.messages import Capacity
from mainstay.engine.protocol.model_config import GgufLayout, ModelConfig, Quantization


class Stamp(NamedTuple):
    """What the file system says of a file. While this stays the same, so do the file's bytes."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class FileIdentity(Struct, frozen=True):
    """What a weight file was at the first start."""

    stamp: Stamp
    checksums: list[int]  # one for each chunk


class EngineConfig(Struct, frozen=True):
    """The model and the settings of an engine. A `None` leaves the choice to the first engine."""

    model_config: ModelConfig
    weight_files: list[str]
    vocab_size: int  # how many ids the tokenizer knows; a checkpoint may pad its vocabulary past that
    max_batch_size: int
    memory_bytes: int  # of the host, free for weights and pool
    threads: int
    saved_dtype: str | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None  # torch's name of an FP8 dtype
    quantization: Quantization | None = None
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    pool_tokens: int | None = None
    step_tokens: int | None = None
    cuda_memory_fraction: float = 1.0
    prefix_caching: bool = True
    gpus: int = 0  # counted once, so that an engine whose card has gone fails and does not take to the CPU
    tokenizer_file: str = ""
    eos_ids: frozenset[int] = frozenset()
    shards: int = 1
    attention: str | None = None
    custom_kernels: bool = True
    graph_rows: tuple[int, ...] | None = None
    overlap: bool | None = None
    speculate: int = 0
    max_loras: int = 0  # 0 serves no adapters
    max_lora_rank: int = 256
    lora_bytes: int | None = None  # the most that adapters take of each rank's device
    start_adapters: dict[str, Adapter] = {}  # by name; the first engine tries each, and a bad one ends the start
    keep_memory: bool = True
    spare_engine: bool | None = None
    gguf: GgufLayout | None = None
    merged_adapter: MergedAdapter | None = None
    identities: dict[str, FileIdentity] = {}  # of the weight files and the adapter's, as they were at the first start

    @property
    def asked_tokens(self) -> int:
        """Return the least that the KV cache must hold, by the limits that were given."""
        return max(self.pool_tokens or 0, self.max_total_tokens or 0, (self.max_input_tokens or 0) + 1)

    def memory_remedy(self, on_gpu: bool) -> str:
        """Return what a user can do about weights that take too much of the memory."""
        remedy = "use more GPUs (--num-shard) or larger ones" if on_gpu else "use a machine with more memory"
        if self.quantization and self.quantization.is_undone_by_adapter:
            return f"{remedy}. {HELD_UNQUANTIZED}"
        return remedy


class Suspect(Struct, frozen=True):
    """A request that was in a failing step. It, or a repeat of it, is a suspect until it has over `length` tokens."""

    fingerprint: int
    length: int
    cohort: int = 0  # the same for suspects that have failed together again; 0 after a single failure


class RestartState(Struct, frozen=True):
    """What a replacement engine inherits from those before it."""

    capacity: Capacity | None = None
    suspects: dict[int, Suspect] = {}  # by request key
    poison_until: dict[int, float] = {}  # by fingerprint: when its refusal ends, on the monotonic clock
    trusts_memory: bool = False  # it may use the kept memory; if not, it first lets go of that (the cold path)
    newest_cohort_first: bool = False  # trials keep failing, so the aim is to blame someone rather than to clear many
