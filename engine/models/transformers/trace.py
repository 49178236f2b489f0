"""Runs a few tokens through a model of full size that has no weights, to see what it caches and how it ends."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.models.generic import NO_INTERFACE
from mainstay.engine.models.transformers import calls, sharding, skeleton
from mainstay.engine.models.transformers.calls import AttentionCall, Unsupported
from mainstay.engine.models.transformers.options import Layout
from mainstay.engine.models.transformers.skeleton import Net
from mainstay.engine.protocol.model_config import AttentionShape, StateShape

# Under this name a model also builds its masks. They show its windows, which not all pass to the attention function.
_WITH_MASKS = "mainstay_trace"
_TOKENS = 3
# The LM head gives these: one that no soft cap bends, and one that any saturates.
_SMALL_LOGIT = 2.0**-12
_HUGE_LOGIT = 2.0**40
# What waits for a GPU, or copies to it from memory that is not pinned.
_WAITING = {
    *("item", "tolist", "numpy", "cpu", "equal", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "tensor", "new_tensor"),
}


class Trace(NamedTuple):
    """What one rank's part of a model is like."""

    layout: Layout
    shapes: tuple[AttentionShape | StateShape, ...]
    active_weights: int  # that each token is multiplied by, without the LM head
    split_blocks: tuple[str, ...]


class _Tracer:
    """A `Calls` that notes each call, and returns zeros."""

    def __init__(self) -> None:
        self.shapes: list[AttentionShape | StateShape] = []
        self.cache_indices: list[int] = []
        self.active_weights = 0
        self.windows: list[tuple[Tensor, int]] = []  # each mask that was made, with its window
        self._stored: list[tuple[int, AttentionCall]] = []  # each call that wrote to the cache, with its index there

    def attend(self, call: AttentionCall) -> Tensor:
        tokens, heads, head_size = call.q.shape
        shape = AttentionShape(
            heads=heads,
            kv_heads=call.k.shape[1],
            head_size=head_size,
            window=self._window(call.mask),
            score_cap=call.soft_cap,
            has_sinks=call.sinks is not None,
            latent_size=call.latent_size,
        )
        alike = [(index, earlier) for index, earlier in self._stored if self.shapes[index] == shape]
        shared = (index for index, earlier in alike if all(map(operator.is_, earlier.given, call.given)))
        index = next(shared, len(self.shapes))
        if index == len(self.shapes):
            self.shapes.append(shape)
            self._stored.append((index, call))
        self.cache_indices.append(index)
        return call.q.new_zeros(tokens, heads * call.v.shape[-1])

    def recur(self, operator: str, state_shape: tuple[int, ...], like: Tensor, *arguments: object) -> Tensor:
        self.cache_indices.append(len(self.shapes))
        self.shapes.append(StateShape(operator, state_shape))
        return like.new_zeros(like.shape)

    def run_experts(self, module: Any, hidden: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        up = module.gate_up_proj if module.has_gate else module.up_proj
        self.active_weights += expert_ids.shape[-1] * (up[0].numel() + module.down_proj[0].numel())
        return torch.zeros_like(hidden)

    def _window(self, mask: Tensor | None) -> int:
        windows = [window for made, window in self.windows if mask is not None and made.is_set_to(mask)]
        if mask is not None and not windows:
            raise Unsupported("it makes an attention mask or bias of its own")
        return windows[0] if windows else 0


def _mask(q_length: int, kv_length: int, local_size: int | None = None, **_: Any) -> Tensor:
    mask = torch.zeros(1, 1, q_length, kv_length)
    calls.current.get().windows.append((mask, local_size or 0))
    return mask


class _Weightless(nn.Module):
    """Stands for a linear layer."""

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.out_features = outputs
        self.in_features = inputs
        self.weight = torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise Unsupported(f"a layer of {self.in_features} inputs is given {x.shape[-1]}")
        calls.current.get().active_weights += self.out_features * self.in_features
        return x.new_zeros(*x.shape[:-1], self.out_features)


class _ProbingHead(_Weightless):
    """Gives logits that show how the model scales and caps them."""

    def forward(self, x: Tensor) -> Tensor:
        logits = x.new_full((*x.shape[:-1], self.out_features), _SMALL_LOGIT)
        logits[..., 1] = _HUGE_LOGIT
        return logits


class _WaitWatcher(TorchFunctionMode):
    """Sees whether any operation would make the host wait for a GPU."""

    has_waited = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            self.has_waited |= any(map(_is_mask_or_list, indices))
        elif name == "repeat_interleave":
            self.has_waited |= isinstance(args[-1], Tensor) and len(args) > 1
        else:
            self.has_waited |= name in _WAITING or (name == "where" and len(args) == 1)
        return func(*args, **(kwargs or {}))


def _is_mask_or_list(index: object) -> bool:
    return isinstance(index, list) or (isinstance(index, Tensor) and index.dtype == torch.bool)


@torch.inference_mode()
def trace(config_json: str, rank: TensorParallelRank, blocks: tuple[str, ...]) -> Trace:
    """Trace one rank's part of a model, with these kinds of block split. Raise `Unsupported` for what it can see."""
    net = skeleton.build(config_json, _WITH_MASKS, calls.IMPLEMENTATION)
    cuts = sharding.split(net, rank, blocks)
    _make_weightless(net, cuts)
    calls.intercept(net)
    tokens = torch.arange(_TOKENS)

    tracer = _Tracer()
    with calls.sent_to(tracer), _called_modules() as called:
        logits = calls.forward(net, tokens, tokens).logits
    if not tracer.shapes:
        raise Unsupported(NO_INTERFACE)

    net.config._attn_implementation = calls.IMPLEMENTATION  # as it will run: building a mask waits too
    with calls.sent_to(_Tracer()), _WaitWatcher() as watcher:
        calls.forward(net, tokens, tokens)

    small, huge = logits[0, -1, :2].tolist()
    logit_scale = small / _SMALL_LOGIT
    layout = Layout(
        cache_indices=tuple(tracer.cache_indices),
        unused=_unused(net, called),
        logit_scale=logit_scale,
        logit_cap=huge if huge < logit_scale * _HUGE_LOGIT / 2 else 0.0,
        waits_for_device=watcher.has_waited,
    )
    return Trace(layout, tuple(tracer.shapes), tracer.active_weights, tuple(sorted(cuts.blocks)))


def _make_weightless(net: Net, cuts: sharding.Sharding) -> None:
    head = net.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        raise Unsupported("it has no single LM head")
    for path, module in list(net.named_modules(remove_duplicate=False)):
        cut = cuts.cuts.get(path)
        if module is head:
            net.set_submodule(path, _ProbingHead(head.out_features, head.in_features))
        elif skeleton.is_linear(path, module, net):
            size = skeleton.linear_size(module)
            net.set_submodule(path, _Weightless(*(cut.shape_of(size) if cut else size)))
        else:
            for name, tensor in skeleton.saved_tensors(module).items():
                cut = cuts.cut_of(path, name)
                zero = torch.zeros((), dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype)
                skeleton.set_tensor(module, name, zero.expand(cut.shape_of(tensor.shape) if cut else tensor.shape))


@contextmanager
def _called_modules() -> Iterator[set[nn.Module]]:
    called: set[nn.Module] = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
        yield called


def _unused(net: Net, called: set[nn.Module]) -> tuple[str, ...]:
    """Return the towers and projectors of a model that has them. They lie in its two top levels."""
    unused: list[str] = []
    for path, module in net.named_modules() if net.config.sub_configs else ():
        is_near_top = path.count(".") <= 1 and path.partition(".")[0] not in unused
        if is_near_top and called.isdisjoint(module.modules()):
            unused.append(path)
    return tuple(unused)


AttentionInterface.register(_WITH_MASKS, calls.attention)
AttentionMaskInterface.register(_WITH_MASKS, _mask)
