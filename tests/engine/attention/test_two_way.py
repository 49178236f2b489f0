"""Two-way attention inside an image, over each kind of page, against the textbook."""

import pytest
import torch

from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.registry import BACK_ENDS
from mainstay.engine.attention.two_way import Block, TwoWayAttention
from mainstay.engine.device.hardware import Hardware, dtype_name
from mainstay.engine.kv_cache import storage
from mainstay.engine.kv_cache.spec import KVCacheConfig
from tests.engine.checkpoints import fill_cache

TOKENS = 100
IMAGE = slice(61, 94)


@pytest.mark.parametrize("window", [0, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["native", "in-place", "gather"])
@torch.inference_mode()
def test_an_images_tokens_see_each_other_and_the_others_stay_causal(name, dtype, window):
    hardware = Hardware(torch.device("cpu"), dtype)
    if name == "native" and not hardware.has_native:
        pytest.skip("the kernels are not compiled")
    layer = AttentionLayer(0, heads=4, kv_heads=2, head_size=16, scale=0.25, window=window)
    config = KVCacheConfig([layer.cache_spec(dtype_name(BACK_ENDS[name].cache_dtype(hardware)))], 5, 32)
    back_end = BACK_ENDS[name](storage.KVCache(config, storage.allocate(config, hardware.device)), hardware)
    fill_cache(back_end, torch.nan)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(TOKENS, heads, 16, generator=generator).to(dtype).float() for heads in (4, 2, 2))

    pages = [3, 0, 2, 1]
    back_end.forward(q[:50], k[:50], v[:50], layer, back_end.plan([Span(0, 50, pages)]))
    spans = [Span(0, 1, [4]), Span(50, TOKENS, pages)]
    metadata = back_end.plan(spans)
    metadata.two_way = TwoWayAttention([Block(12, IMAGE.stop - IMAGE.start)], spans, back_end, lambda window: True)
    out = back_end.forward(q[49:], k[49:], v[49:], layer, metadata)

    distances = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)
    is_visible = distances >= 0
    is_visible[IMAGE, IMAGE] = True
    is_visible &= distances < (window or TOKENS)
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * layer.scale
    weights = scores.masked_fill(~is_visible, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1)).flatten(1)
    torch.testing.assert_close(out[1:], expected[50:], atol=1e-5 if dtype == torch.float32 else 2e-2, rtol=0)
