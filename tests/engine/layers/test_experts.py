"""A mixture of experts on a CPU, compiled and by the loop, against float64."""

import io
import pickle
from functools import partial

import pytest
import torch

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu import ops as compiled
from tests.engine.checkpoints import CPU
from tests.engine.layers.mixtures import Mixture, call

WITHOUT_KERNELS = Hardware(CPU.device, torch.float32, custom_kernels=False)
EVERY_FORM = ["plain", "awq", "act-order", "mixed", "mxfp4", "nvfp4", "fp8", "q2_k", "iq3"]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("form", EVERY_FORM)
def test_the_kernel_and_the_loop_give_the_definition(build, form):
    mixture = Mixture(form, hidden=288, biases=form != "fp8")
    routed = mixture.routed(40)
    compiled_experts = mixture.on(CPU)
    assert (len(compiled_experts.down.packed_stacks), len(compiled_experts.down.stacks)) == (
        1 + 2 * (form == "mixed"),
        0,
    )
    assert mixture.error(call(compiled_experts, *routed), *routed) < 2e-5
    assert mixture.error(call(mixture.on(WITHOUT_KERNELS), *routed), *routed) < 2e-5


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float16, 1e-5), (torch.bfloat16, 0.02)])
def test_16_bit_experts_of_ragged_sizes(build, monkeypatch, dtype, allowed):
    monkeypatch.setattr(library, "has_pairs", lambda: True)
    mixture = Mixture("plain", hidden=70, width=21)
    routed = mixture.routed(9)
    assert mixture.error(call(mixture.on(Hardware(CPU.device, dtype)), *routed), *routed) < allowed


@pytest.mark.parametrize(("form", "count", "tokens"), [("plain", 3, 500), ("mxfp4", 40, 30)])
def test_a_token_gets_the_same_bits_in_any_batch_on_any_number_of_threads(build, threads, form, count, tokens):
    mixture = Mixture(form, count, hidden=96, width=40 if form == "plain" else 32)
    run = partial(call, mixture.on(CPU), activate=partial(compiled.gated, gelu=False))
    routed = mixture.routed(tokens, top_k=3)
    threads(1)
    together = run(*routed)
    assert mixture.error(together, *routed) < 1e-5
    for thread_count, part in ((3, slice(None)), (7, slice(0, 1)), (2, slice(5, 22))):
        threads(thread_count)
        assert run(*(each[part] for each in routed)).equal(together[part])


@pytest.mark.parametrize("hardware", [CPU, WITHOUT_KERNELS], ids=["compiled", "loop"])
def test_the_ranks_results_add_up(hardware):
    mixture = Mixture("mixed")
    ranks = [mixture.on(hardware, own) for own in (range(2), range(2, 3), range(3, 5), range(5, 5))]
    for tokens in (1, 12):
        routed = mixture.routed(tokens)
        assert mixture.error(sum(call(rank, *routed) for rank in ranks), *routed) < 1e-5


@pytest.mark.parametrize("hardware", [CPU, WITHOUT_KERNELS], ids=["compiled", "loop"])
@pytest.mark.parametrize("form", ["mixed", "nvfp4", "iq3"])
def test_every_tensor_is_listed_and_can_be_moved_in_place(hardware, form):
    """As kept memory moves them, and then pickles the rest."""
    mixture = Mixture(form)
    experts, routed = mixture.on(hardware), mixture.routed(6)
    wanted = call(experts, *routed)
    tensors = {id(tensor): tensor for tensor in experts.named_tensors().values()}
    for tensor in tensors.values():
        assert tensor.is_contiguous()
        old = tensor.clone()
        torch.utils.swap_tensors(tensor, old)
        old.zero_()

    class OnlyListed(pickle.Pickler):
        def persistent_id(self, value):
            assert not torch.is_tensor(value) or id(value) in tensors
            return 0 if torch.is_tensor(value) else None

    OnlyListed(io.BytesIO()).dump(experts)
    assert call(experts, *routed).equal(wanted)
    assert call(pickle.loads(pickle.dumps(experts)), *routed).equal(wanted)


def test_shapes_that_the_kernels_would_read_past_are_refused():
    mixture = Mixture("plain")
    experts, (hidden, ids, weights) = mixture.on(CPU), mixture.routed(3)
    for wrong in ((hidden[:, :64], ids, weights), (hidden[:2], ids, weights), (hidden, ids, weights[:, :1])):
        with pytest.raises(ValueError, match="experts of 96 inputs cannot take"):
            call(experts, *wrong)
    with pytest.raises(ValueError, match=r"the activation gave \[6, 8\], for experts 48 wide"):
        call(experts, hidden, ids, weights, activate=lambda x: x[:, :8])
