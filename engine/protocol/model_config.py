"""A model's shape and weight format, as read from its checkpoint."""

from typing import Any

from msgspec import Struct

from mainstay.engine.protocol.vision import VisionConfig

TRANSFORMERS = "transformers"  # the `ModelConfig.model` of the transformers back end


class RopeConfig(Struct, frozen=True):
    """The settings of rotary position embedding (RoPE), under the names that checkpoints use."""

    rope_theta: float
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 0
    partial_rotary_factor: float = 1.0
    attention_factor: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()


class AttentionShape(Struct, frozen=True, tag="attention"):
    """One attention layer, as the KV cache and the attention back ends see it."""

    heads: int
    kv_heads: int
    head_size: int
    window: int = 0  # the sliding window, counting the newest token; 0 is none
    score_cap: float = 0.0  # the soft cap on scores; 0 is none
    has_sinks: bool = False
    latent_size: int = 0  # in latent attention (MLA), a value is this many leading numbers of its key; else 0


class StateShape(Struct, frozen=True, tag="state"):
    """One recurrent state that each sequence has. `engine.layers.recurrent` gives each operator's `shape`."""

    operator: str  # a field of `RecurrentOperators`
    shape: tuple[int, ...]


class WeightBytes(Struct, frozen=True):
    """What some weights take in memory."""

    quantized_bytes: int = 0
    values: int = 0  # the weights that are held in the server's dtype


class ModelConfig(Struct, frozen=True):
    """A model's sizes, and the settings of the shared layers. What only one model needs goes in `options`."""

    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context_tokens: int
    norm_eps: float
    rotary: RopeConfig
    model: str = "llama"  # the module of `engine.models` that builds it
    options: dict[str, Any] = {}  # for that module alone
    vision: VisionConfig | None = None  # if its images are served

    tied_embeddings: bool = False
    fused_projections: bool = False  # the checkpoint has qkv_proj and gate_up_proj
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    windows: tuple[int, ...] = ()  # each layer's sliding window, counting the newest token; 0 is none
    score_cap: float = 0.0  # the soft cap on attention scores; 0 is none
    score_scale: float | None = None  # where it is not 1 / sqrt(head_size)
    qk_norm: bool = False  # each query and key head is normed before RoPE

    gelu: bool = False  # the MLP's activation is tanh GELU, and not SiLU
    norm_offset: float = 0.0  # a norm multiplies by its saved weight plus this
    float32_residual: bool = False  # the residual stream overflows float16

    # The rest is for a model on the transformers back end, whose layers may all differ.
    cached_layers: tuple[AttentionShape | StateShape, ...] = ()  # all that it caches, in the order of use
    rank_layers: tuple[AttentionShape | StateShape, ...] = ()  # the same for one rank, once the model has been traced
    active_weights: int = 0  # those that one rank's layers multiply each token by
    block_units: dict[str, int] = {}  # for each kind of block that can be split: what the world size must divide
    block_bytes: dict[str, WeightBytes] = {}  # by the kind of block, from the checkpoint's headers

    @property
    def is_native(self) -> bool:
        return self.model != TRANSFORMERS

    @property
    def cache_shapes(self) -> tuple[AttentionShape | StateShape, ...]:
        """Return what each layer caches. A layer's index in the cache is its place here."""
        return self.cached_layers or tuple(
            AttentionShape(self.heads, self.kv_heads, self.head_size, self.window(index), self.score_cap)
            for index in range(self.layers)
        )

    @property
    def attention_shapes(self) -> list[AttentionShape]:
        """Return each different shape of attention once."""
        return [shape for shape in dict.fromkeys(self.cache_shapes) if isinstance(shape, AttentionShape)]

    @property
    def state_shapes(self) -> list[StateShape]:
        """Return each different shape of recurrent state once."""
        return [shape for shape in dict.fromkeys(self.cache_shapes) if isinstance(shape, StateShape)]

    @property
    def scale(self) -> float:
        """Return the softmax scale of attention."""
        return self.score_scale or float(self.head_size**-0.5)

    @property
    def long_rope_after(self) -> int | None:
        """Return the length past which LongRoPE rotates a whole sequence by its long frequencies, if it is used."""
        return self.rotary.original_max_position_embeddings if self.rotary.rope_type == "longrope" else None

    @property
    def two_way_tokens(self) -> int:
        """Return the most tokens of an image that must be computed in one step, or 0 if any image may be divided."""
        return self.vision.family.two_way_tokens if self.vision else 0

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    @property
    def layer_weights(self) -> int:
        """Return the number of weights in one decoder layer's matrices that each token is multiplied by."""
        if self.active_weights:
            return self.active_weights // self.layers
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        mlp = 3 * self.mlp_size
        return self.hidden_size * (attention + mlp)


class Group(Struct, frozen=True):
    """The inputs that share a scale, and what the scales take in memory."""

    size: int = 0  # 0 is all the inputs
    scale_bytes: int = 8  # for each group: by default a float32 scale and a float32 offset
    row_bytes: int = 0  # for each output, where the scales have a second level


class Quantization(Struct, frozen=True):
    """How the weights are, or are to be, quantized. `bits`, `group` and the shares give their size in memory."""

    method: str  # the checkpoint's format, or with `at_load` a value of --quantize
    bits: float  # of a code, or the mean of several formats
    group: Group = Group()
    at_load: bool = False
    layer_share: float = 1.0  # the fraction of the decoder layers' weights that is quantized
    table_share: float = 0.0  # the same for the embedding and the LM head
    block: tuple[int, int] | None = None  # outputs and inputs that share a scale, where that is a tile
    zeros_less_one: bool = False  # as GPTQ's first format stores them
    fp8_activations: bool = False  # the checkpoint was made for its FP8 matrices' inputs to be rounded to FP8 too
    is_undone_by_adapter: bool = False  # the matrices that a merged adapter changes are held unquantized


class GgufTensor(Struct, frozen=True, array_like=True):
    """Where one tensor lies in a GGUF file, and its type."""

    file: str
    offset: int
    type: str
    shape: tuple[int, ...]
    row_bytes: int


class GgufLayout(Struct, frozen=True):
    """All the tensors of a GGUF model. Its header is slow to parse, so that is done only at the first start."""

    tensors: dict[str, GgufTensor]  # under llama.cpp's names
    interleaved_head_size: int = 0  # set where the two rows of each RoPE pair are neighbours
