"""Catches each call in transformers' code that mixes tokens or runs experts, and hands it on in our own terms.

transformers sees a batch as one sequence with no cache. Only these calls know whose tokens are whose. They go to the
`Calls` that is current: a `Step` while serving, and a `Tracer` before that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface
from transformers.activations import ACT2FN
from transformers.integrations.moe import ExpertsInterface

from mainstay.engine.models.transformers import skeleton
from mainstay.engine.models.transformers.skeleton import Net

IMPLEMENTATION = "mainstay"  # our name among transformers' attention and experts functions


class Unsupported(Exception):
    """The model does something that cannot be batched here. The message says what."""


class AttentionCall(NamedTuple):
    """One layer's attention. Each tensor is [tokens, heads, size]."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    soft_cap: float
    sinks: Tensor | None
    latent_size: int
    given: tuple[Tensor, Tensor]  # the very k and v that the model passed; layers that share their KV pass the same
    mask: Tensor | None


class Calls(Protocol):
    """What carries out a forward pass's calls, in their order."""

    def attend(self, call: AttentionCall) -> Tensor:
        """Return [tokens, heads * value size]."""

    def recur(self, operator: str, state_shape: tuple[int, ...], like: Tensor, *arguments: object) -> Tensor:
        """Return the output of one of `RecurrentOperators`, which has the shape of `like`."""

    def run_experts(self, module: Any, hidden: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor: ...


current: ContextVar[Any] = ContextVar("calls", default=None)


@contextmanager
def sent_to(calls: Calls) -> Iterator[None]:
    token = current.set(calls)
    try:
        yield
    finally:
        current.reset(token)


def forward(net: Net, input_ids: Tensor, positions: Tensor) -> Any:
    return net(input_ids=input_ids.long()[None], position_ids=positions.long().unsqueeze(-2), use_cache=False)


def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> tuple[Tensor, None]:
    """Be transformers' attention function. It gives [1, heads, tokens, size], and wants tokens before heads."""
    if len(q) != 1 or q.shape[2] != k.shape[2]:
        raise Unsupported("its attention does not give each token one key")
    if options.get("position_bias") is not None:
        raise Unsupported("it adds a bias to its attention scores")
    sinks = options.get("s_aux")
    call = AttentionCall(
        q=q[0].transpose(0, 1),
        k=k[0].transpose(0, 1),
        v=v[0].transpose(0, 1),
        scale=float(options.get("scaling") or q.shape[-1] ** -0.5),
        soft_cap=float(options.get("softcap") or 0),
        sinks=None if sinks is None else sinks.float(),
        latent_size=0,
        given=(k, v),
        mask=attention_mask,
    )
    attend = _attend_to_latents if skeleton.has_latents(module) else _attend_to_heads
    return attend(call, module)[None], None


def _attend_to_heads(call: AttentionCall, module: Any) -> Tensor:
    """Return [tokens, heads, value size]. The cache has one size of head, so the shorter kind is padded with zeros."""
    tokens, heads, key_size = call.q.shape
    value_size = call.v.shape[-1]
    if key_size != value_size:
        size = max(key_size, value_size)
        q, k, v = (functional.pad(each, (0, size - each.shape[-1])) for each in (call.q, call.k, call.v))
        call = call._replace(q=q, k=k, v=v)
    attended: Tensor = current.get().attend(call)
    return attended.view(tokens, heads, -1)[..., :value_size].contiguous()


def _attend_to_latents(call: AttentionCall, module: Any) -> Tensor:
    """Fold the keys' expansion into the queries, and expand only the result, so that the cache holds the latents."""
    tokens, heads, _ = call.q.shape
    latent_size = call.v.shape[-1]
    unrotated_size = module.qk_nope_head_dim
    expansion = module.kv_b_proj.weight.view(heads, -1, latent_size)
    folded = torch.einsum("thn,hnl->thl", call.q[..., :unrotated_size], expansion[:, :unrotated_size])
    q = torch.cat([folded, call.q[..., unrotated_size:]], -1)
    attended = current.get().attend(call._replace(q=q, latent_size=latent_size))
    return torch.einsum("thl,hvl->thv", attended.view(tokens, heads, -1), expansion[:, unrotated_size:]).contiguous()


def _keep_latents(latents: Tensor, rotated_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Take the place of a module's `expand_kv`."""
    keys = torch.cat([latents, rotated_keys], -1)
    return keys, keys[..., : latents.shape[-1]]


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if module.has_post_expert_norm:
        raise Unsupported("it norms each expert's output")
    output: Tensor = current.get().run_experts(module, hidden_states, top_k_index, top_k_weights)
    return output


def _causal_conv(
    conv1d: nn.Conv1d, hidden_states: Tensor, cache: None, layer_idx: int, activation: str | None = None, **_: Any
) -> Tensor:
    if conv1d.dilation != (1,):
        raise Unsupported("its convolution is dilated")
    x = hidden_states[0].T
    weight = conv1d.weight[:, 0].T.float().contiguous()
    bias = None if conv1d.bias is None else conv1d.bias.float()
    silu = activation in ("silu", "swish")
    out: Tensor = current.get().recur("causal_conv", (len(weight) - 1, x.shape[1]), x, x, weight, bias, silu)
    if activation and not silu:
        out = ACT2FN[activation](out)
    return out.T[None]


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
    tokens, heads, value_size = value[0].shape
    state_shape = (heads, key.shape[-1], value_size)
    log_decay = g.float().reshape(tokens, heads, -1)
    arguments = (query[0], key[0], value[0], log_decay, beta[0].float())
    return current.get().recur("delta_rule", state_shape, value[0], *arguments)[None], None


def _mamba2_scan(module: Any, hidden: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **_: Any) -> Tensor:
    x = hidden[0].unflatten(-1, (-1, module.head_dim))
    b, c = (each[0].unflatten(-1, (-1, module.ssm_state_size)) for each in (b, c))
    dt = functional.softplus(dt[0].float() + module.dt_bias).clamp(*module.time_step_limit)
    a = -module.A_log.float().exp()
    state_shape = (x.shape[1], module.ssm_state_size, module.head_dim)
    scanned: Tensor = current.get().recur("mamba2_scan", state_shape, x, x, dt, a, b, c)
    skipped: Tensor = module.D[:, None] * x
    return (scanned + skipped).flatten(1)[None]


_RECURRENT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _causal_conv,
    "chunk_gated_delta_rule": _delta_rule,
    "chunk_kda": _delta_rule,
    "mamba2_scan_forward": _mamba2_scan,
}


class _Kernel(nn.Module):
    """One of our functions, in the form in which a module holds those that a kernel may replace."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)


def intercept(net: Net) -> None:
    """Catch the calls for which transformers has no registry. No other model is affected."""
    for module in net.modules():
        if skeleton.has_latents(module):
            module.expand_kv = _keep_latents
        replaceable = getattr(module, "_kernel_funcs", {})
        for name in replaceable.keys() & _RECURRENT_FUNCTIONS.keys():
            replaceable[name] = _Kernel(_RECURRENT_FUNCTIONS[name])


AttentionInterface.register(IMPLEMENTATION, attention)
ExpertsInterface.register(IMPLEMENTATION, _experts)
