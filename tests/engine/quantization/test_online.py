import pytest
import torch

from bench.rounding import layer_matrices
from mainstay.engine.checkpoint import quantization_config
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.models import families
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization import online
from tests.engine.checkpoints import config_of, load, read, source
from tests.engine.quantization.compare import assert_same_answers, assert_same_weights
from tests.engine.quantization.writers import WRITERS, edit_tensors, opened, replace_weights, save_plain

O_PROJ = "model.layers.0.self_attn.o_proj"


def eetq(plain, _out):
    """EETQ needs a GPU, so this is its rule: 128 steps to a row's largest magnitude, in torch's own quantizer."""
    weights = {f"{name}.weight": module.weight.data for name, module in layer_matrices(opened(plain)).items()}
    return {
        name: torch.fake_quantize_per_channel_affine(
            each, each.abs().amax(1) / 128, torch.zeros(len(each), dtype=torch.int32), 0, -128, 127
        )
        for name, each in weights.items()
    }


ORACLES = {
    "eetq": eetq,
    "bitsandbytes": WRITERS["llm-int8"],
    "bitsandbytes-nf4": WRITERS["nf4"],
    "bitsandbytes-fp4": WRITERS["fp4"],
    "fp8": WRITERS["fp8-channels"],
}


@pytest.mark.parametrize("family", families.FAMILIES)
@pytest.mark.parametrize("method", quantization_config.AT_LOAD)
def test_a_method_gives_its_librarys_weights_on_any_number_of_ranks(tmp_path, monkeypatch, method, family):
    monkeypatch.setattr(online, "_WEIGHTS_AT_ONCE", 3000)
    original, plain = (save_plain(tmp_path / name, family) for name in ("original", "plain"))
    for folder in (original, plain) if method == "bitsandbytes" else ():  # which starts from 16 bits
        edit_tensors(folder, lambda saved: saved.update({name: each.half().float() for name, each in saved.items()}))
    replace_weights(plain, ORACLES[method](plain, tmp_path / "unused"))
    assert_same_weights(original, plain, method, ranks=(1, 2, 4) if family == "llama" else [2])
    assert_same_answers(original, plain, method)


@pytest.mark.parametrize("method", quantization_config.AT_LOAD)
def test_zeros_stay_zeros_in_a_width_that_is_no_whole_block(method):
    weight = torch.randn(3, 100, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [0], [1e4]])
    rounded = online.METHODS[method](weight).dequantize()
    assert not rounded[1].any()
    assert ((rounded - weight).norm(dim=1) <= 0.2 * weight.norm(dim=1)).all()


def test_what_is_not_a_number_is_refused_and_the_tables_stay_plain(tmp_path):
    model = read(config_of(save_plain(tmp_path)), source(tmp_path, "eetq"), TensorParallelRank())
    assert all(isinstance(table, torch.Tensor) for table in (model.embedding.weight, *model.lm_head.weights))
    edit_tensors(tmp_path, lambda tensors: tensors[f"{O_PROJ}.weight"][5, 5].fill_(torch.nan))
    with pytest.raises(StartError, match=f"{O_PROJ}.weight holds values that are not finite"):
        load(tmp_path, quantize="eetq")
