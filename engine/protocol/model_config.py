"""A model's shape and weight format, as read from its checkpoint."""

from msgspec import Struct


class RopeConfig(Struct, frozen=True):
    """Rotary position settings, under the names that checkpoints use."""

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


class ModelConfig(Struct, frozen=True):
    """The description that drives the decoder."""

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
    tied_embeddings: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    windows: tuple[int, ...] = ()  # for each layer, how many tokens it sees with the newest; 0 is all
    score_cap: float = 0.0  # scores are bent by tanh to stay within this; 0 is none
    logit_cap: float = 0.0  # likewise
    score_scale: float | None = None  # where it does not follow from the head size
    window_rotary: RopeConfig | None = None  # where layers with a window have their own
    embedding_scale: float = 1.0
    gelu: bool = False  # the gate's activation is GELU by tanh, and not SiLU
    head_norms: bool = False  # each query and key is normed before it is rotated
    post_norms: bool = False  # what attention and the MLP give is normed before it joins the residual
    norm_offset: float = 0.0  # norms multiply by this plus their saved weight
    fused_projections: bool = False  # the checkpoint has qkv_proj and gate_up_proj

    @property
    def scale(self) -> float:
        return self.score_scale or float(self.head_size**-0.5)

    @property
    def short_tokens(self) -> int | None:
        """Under longrope, all of a sequence is rotated differently once it has more tokens than this."""
        return self.rotary.original_max_position_embeddings if self.rotary.rope_type == "longrope" else None

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    @property
    def layer_weights(self) -> int:
        return self.hidden_size * (3 * self.mlp_size + 2 * (self.heads + self.kv_heads) * self.head_size)


class Quantization(Struct, frozen=True):
    """How the weights are, or are to be, quantized. `bits`, `group` and the shares tell what they take in memory."""

    method: str  # the checkpoint's format, or with `at_load` a value of --quantize
    bits: float  # of a code: 4 or 8, or their mean
    group: int = 0  # inputs that share a scale; 0 is all of them
    at_load: bool = False
    layer_share: float = 1.0  # how much of the layers' weights is quantized
    table_share: float = 0.0  # and of the embedding and the head
    block: tuple[int, int] | None = None  # outputs and inputs that share a scale, where that is a tile
    zeros_less_one: bool = False  # as GPTQ's first format stores them


class GgufTensor(Struct, frozen=True, array_like=True):
    file: str
    offset: int
    type: str
    shape: tuple[int, ...]
    row_bytes: int


class GgufLayout(Struct, frozen=True):
    tensors: dict[str, GgufTensor]  # under llama.cpp's names
    interleaved_head_size: int = 0  # where the rows of each rotary pair are neighbours
