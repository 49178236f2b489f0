"""Our calls into torch's paged flash attention. Without a GPU a plain function stands behind torch's real operator."""

import pytest
import torch
from torch.nn.attention import varlen

from mainstay.engine.attention import torch_flash
from mainstay.engine.attention.base import Span
from mainstay.engine.attention.torch_flash import TorchFlashAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import selfcheck
from tests.engine.attention import stand_ins
from tests.engine.attention.ragged import assert_equals_reference, one_layer, shape_of
from tests.engine.checkpoints import Oracle, load, real_engine, save_tiny
from tests.engine.fakes import ids, run, submit

pytestmark = pytest.mark.skipif(not torch_flash.reads_pages(), reason="this torch's operator reads no pages")

CPU = Hardware(torch.device("cpu"), torch.float32)
PAGE = 256


@pytest.fixture(autouse=True)
def calls():
    made = []

    def noting(*given, **options):
        made.append((given, options))
        return stand_ins.flash(*given, **options)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", noting, "CPU")
        yield made


@pytest.mark.parametrize(
    "shape", [shape_of(8, 2, 64), shape_of(4, 4, 24, windows=(PAGE + 3,)), shape_of(2, 1, 8, windows=(1,))]
)
def test_ragged_steps_equal_the_reference_and_the_self_check_passes(shape):
    assert_equals_reference(TorchFlashAttention, shape, CPU, [1, PAGE - 1, PAGE, PAGE + 1, 700], steps=6, page=PAGE)
    assert selfcheck.error_of("torch-flash", shape, CPU) < selfcheck.tolerance(torch.float32)


def test_a_model_on_static_buffers_gives_transformers_tokens(tmp_path):
    folder, prompts = save_tiny(tmp_path, family="mistral", sliding_window=20), [list(range(250)), [7, 8]]
    engine = real_engine(load(folder), 4, PAGE, 100, "torch-flash", overlap=True, graph_rows=(4,))
    answers = run(engine, *(submit(prompt, 12) for prompt in prompts))
    assert list(map(ids, answers)) == [Oracle(folder).greedy(prompt, 12) for prompt in prompts]


@pytest.mark.parametrize(("start", "window", "public"), [(290, 0, (-1, 0)), (290, 9, (8, 0)), (299, 0, (-1, -1))])
def test_the_operator_gets_what_torch_s_public_function_would_give_it(calls, start, window, public):
    shape = shape_of(4, 2, 8, windows=(window,))
    (attention, layer), q = one_layer(TorchFlashAttention, shape, CPU, 2, PAGE), torch.randn(300 - start, 4, 8)
    for tensor in attention.cache.tensors():
        tensor.normal_()
    ours = attention.attend(q, layer, attention.plan([Span(start, 300, [1, 0])]))
    [(given, options)] = calls
    paged = {name: options[name] for name in ("seqused_k", "block_table", "scale")}
    theirs = varlen.varlen_attn(*given[:7], window_size=public, enable_gqa=True, **paged)
    assert torch.equal(ours, theirs.flatten(1))
    assert (calls[1][0][7:], calls[1][1].keys()) == (given[7:], options.keys())


@pytest.mark.slow
def test_triton_flash_gives_it_the_prompts_that_need_no_splitting(calls):
    pytest.importorskip("triton")
    card = Hardware(torch.device("cpu"), torch.float32, capability=90, processors=4)
    assert selfcheck.error_of("triton-flash", shape_of(2, 1, 16), card) < selfcheck.tolerance(torch.float32)
    # Neither the check's decodes, nor its short chunk on a long prefix.
    assert [options["seqused_k"].tolist() for _, options in calls] == [[2, PAGE, 200, PAGE + 5], [2 * PAGE + 14]]
