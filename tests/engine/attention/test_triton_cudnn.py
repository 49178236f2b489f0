"""Long prefixes in blocks for cuDNN. Without a GPU, plain functions stand behind torch's two real operators."""

import pytest
import torch

from mainstay.engine.attention import torch_flash, triton_cudnn
from mainstay.engine.attention.base import Span
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.attention.triton import TritonAttention
from mainstay.engine.attention.triton_cudnn import TritonCudnnAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import selfcheck
from tests.engine.attention import stand_ins
from tests.engine.attention.ragged import LikeAGpu, one_layer, shape_of

pytestmark = pytest.mark.skipif(not torch_flash.reads_pages(), reason="this torch's operator reads no pages")

CARD = Hardware(torch.device("cpu"), torch.float32, capability=90, processors=4)
PAGE = 256
TILE = 2048
BLOCK = 512


@pytest.fixture
def plans():
    """What cuDNN would find its plan by, for each call: the sizes and the strides."""
    met = []

    def noting(*given, **options):
        met.append(tuple((tensor.shape, tensor.stride()) for tensor in given[:3]))
        return stand_ins.cudnn(*given, **options)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", stand_ins.flash, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention", noting, "CPU")
        yield met


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(triton_cudnn, "TILE_TOKENS", TILE)
    monkeypatch.setattr(TritonCudnnAttention, "copied_block_tokens", BLOCK)


def error_of_step(chunks, shape, card=CARD, sharpness=1):
    """Return the error of a step of these (start, size) chunks, on scattered pages. Unwritten slots are NaN."""
    torch.manual_seed(0)
    widths = [-(-(start + size) // PAGE) for start, size in chunks]
    tables = torch.randperm(sum(widths)).split(widths)
    spans = [Span(start, start + size, pages.tolist()) for (start, size), pages in zip(chunks, tables, strict=True)]
    tested, layer = one_layer(TritonCudnnAttention, shape, card, sum(widths), PAGE)
    reference = ReferenceAttention(tested.cache, card)
    contexts = [span._replace(start=0) for span in spans]
    k, v = torch.randn(2, sum(span.end for span in spans), layer.kv_heads, layer.head_size).to(card.activations)
    reference.store(k, v, layer, reference.plan(contexts))
    qkv = torch.randn(sum(span.size for span in spans), layer.heads + 2, layer.head_size) * sharpness
    q = qkv.to(card.activations)[:, : layer.heads]
    actual = tested.attend(q, layer, tested.plan(spans))
    return selfcheck.distance(actual, reference.attend(q, layer, reference.plan(spans)))


@pytest.mark.parametrize(
    ("chunks", "calls"),
    [
        ([(BLOCK, TILE)], 1),
        ([(3 * BLOCK + 300, TILE - 200)], 3),
        ([(0, 5), (2 * BLOCK - 1, 2 * TILE - 400), (300, 9), (2 * BLOCK, TILE)], 2 + 2),
        ([(BLOCK - 1, TILE)], 0),
        ([(4 * BLOCK, TILE + 1)], 0),
    ],
    ids=["one block", "a padded tile", "several chunks", "too short a prefix", "too much padding"],
)
def test_a_step_equals_the_reference_and_needs_one_plan(plans, small_blocks, chunks, calls):
    assert error_of_step(chunks, shape_of(4, 2, 16)) < 1e-5
    assert len(plans) == calls
    assert len(set(plans)) <= 1


def test_a_short_chunk_on_a_long_prefix_is_still_split(plans, small_blocks, monkeypatch):
    tested, layer = one_layer(TritonCudnnAttention, shape_of(1, 1, 16), CARD, 16, PAGE)
    splitting = []
    monkeypatch.setattr(TritonAttention, "prefill", lambda *given: splitting.append(given[-1].spans))
    spans = [Span(BLOCK, BLOCK + 9, [0, 1, 2]), Span(BLOCK, BLOCK + TILE, list(range(3, 13)))]
    tested.attend(torch.zeros(9 + TILE, 1, 16), layer, tested.plan(spans))
    assert (splitting, plans) == ([spans], [])


def test_a_layer_with_a_window_is_left_to_flash_attention(plans, small_blocks):
    assert error_of_step([(2 * BLOCK, TILE)], shape_of(2, 1, 16, windows=(BLOCK + 9,))) < 1e-5
    assert not plans


@pytest.mark.parametrize("sharpness", [1, 200])
def test_many_blocks_in_bfloat16_lose_no_more_than_a_few_roundings(plans, small_blocks, sharpness):
    card = LikeAGpu(torch.device("cpu"), torch.bfloat16, capability=90)
    error = error_of_step([(16 * BLOCK, TILE)], shape_of(1, 1, 32), card, sharpness)
    assert error < torch.finfo(torch.bfloat16).eps
    assert len(plans) == 16


@pytest.mark.slow
def test_the_self_check_reaches_cudnn_and_sees_log_sums_in_the_wrong_base(plans, monkeypatch):
    pytest.importorskip("triton")
    shape = shape_of(4, 2, 16)
    assert selfcheck.error_of("triton-cudnn", shape, CARD) < selfcheck.tolerance(torch.float32)
    assert len(plans) == 1
    right = stand_ins.cudnn

    def in_base_two(*given, **options):
        out, log_sums, *rest = right(*given, **options)
        return out, log_sums * 1.4427, *rest

    monkeypatch.setattr(stand_ins, "cudnn", in_base_two)
    assert selfcheck.error_of("triton-cudnn", shape, CARD) > selfcheck.tolerance(torch.bfloat16)
