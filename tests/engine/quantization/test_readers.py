"""Each format against its own library's weights, and against transformers on those weights."""

import json
import re

import pytest
import torch

from mainstay.engine.checkpoint import footprint, quantization_config
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.models import families
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization.weight import fuse
from tests.engine.checkpoints import config_of, load, source
from tests.engine.loader.test_checkpoints import edit_config
from tests.engine.quantization.compare import assert_same_answers, assert_same_weights, held_bytes, matrices
from tests.engine.quantization.writers import WRITERS, edit_tensors, save_pair

O_PROJ = "model.layers.0.self_attn.o_proj"


@pytest.mark.parametrize("writer", WRITERS)
def test_a_format_is_read_as_its_library_reads_it(tmp_path, writer):
    pair = save_pair(tmp_path, writer, attention_bias=True)
    assert_same_weights(*pair)
    assert_same_answers(*pair)
    assert_looks_plain(*pair)


def assert_looks_plain(folder, plain):
    """To a model that knows nothing of formats, and to the estimate of memory."""
    reader, plain_reader = source(folder), source(plain)
    shapes = {name: reader.shape(name) for name in reader.names()}
    assert shapes == {name: plain_reader.shape(name) for name in plain_reader.names()}
    reckoned = footprint.tensor_bytes(reader.headers, quantization_config.read(folder), value_bytes=4)
    assert reckoned.keys() == shapes.keys()
    for name in filter(re.compile(r"\.0\..*(q|down)_proj\.weight").search, shapes):
        torch.testing.assert_close(reader.take(name, *shapes[name]), plain_reader.take(name, *shapes[name]))
        [weight] = fuse([reader.matrix(name.removesuffix(".weight"), *shapes[name])])
        order = getattr(weight, "order", None)
        assert reckoned[name] == held_bytes(weight) - (0 if order is None else order.nbytes)

    unread = source(folder)
    for name in shapes:
        unread.ignore(name)
    unread.check_all_taken()


@pytest.mark.parametrize("writer", ["awq", "gptq-desc-act", "w4a16-asymmetric", "fp8", "nf4-double"])
@pytest.mark.parametrize("family", [each for each in families.FAMILIES if each != "llama"])
@pytest.mark.slow
def test_every_family_in_every_format(tmp_path, family, writer):
    pair = save_pair(tmp_path, writer, family)
    assert_same_weights(*pair, ranks=[2])
    assert_same_answers(*pair)


def test_blocks_that_straddle_rows(tmp_path):
    pair = save_pair(tmp_path, "nf4-double", hidden_size=96, intermediate_size=104)
    assert_same_weights(*pair)
    assert_same_answers(*pair)


def test_compressed_tensors_with_scattered_groups(tmp_path):
    """Its library no longer writes these, so the inputs of one that it wrote are shuffled."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    (folder, plain), order = save_pair(tmp_path, "w4a16"), torch.randperm(64)

    def scatter(tensors):
        values = unpack_from_int32(tensors[f"{O_PROJ}.weight_packed"], 4, (64, 64))
        tensors[f"{O_PROJ}.weight_packed"] = pack_to_int32(values[:, order], 4)
        tensors[f"{O_PROJ}.weight_g_idx"] = order.int() // 32

    edit_tensors(folder, scatter)
    edit_tensors(plain, lambda tensors: tensors.update({f"{O_PROJ}.weight": tensors[f"{O_PROJ}.weight"][:, order]}))
    assert_same_weights(folder, plain)


def test_scattered_groups_of_the_down_projection_are_gathered_before_the_split(tmp_path):
    folder, _ = save_pair(tmp_path, "gptq-desc-act")
    _, out, _, down = matrices(folder, TensorParallelRank(1, 2))[:4]
    assert (out.weights[0].order is None, down.weights[0].order is None) == (False, True)


def test_an_old_awq_export(tmp_path):
    folder, plain = save_pair(tmp_path, "awq")
    edit_config(folder, quantization_config=None)
    (folder / "quant_config.json").write_text('{"zero_point": true, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}')
    assert_same_weights(folder, plain, quantize="awq", ranks=[1])


def test_an_old_gptq_export_has_biases_of_zero_and_no_index(tmp_path):
    folder, plain = save_pair(tmp_path, "gptq-ragged")
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 128}))
    edit_config(folder, quantization_config=None)
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.0.mlp.down_proj.g_idx"))
    edit_tensors(folder, lambda tensors: tensors.update({f"{O_PROJ}.bias": torch.zeros(64)}))
    assert_same_weights(folder, plain)
    edit_tensors(folder, lambda tensors: tensors[f"{O_PROJ}.bias"].fill_(0.1))
    with pytest.raises(StartError, match=f"no place for: {O_PROJ}.bias"):
        load(folder)


def test_a_quantized_head_is_used_though_the_config_ties_it(tmp_path):
    folder, _ = save_pair(tmp_path, "awq", vocab_size=64, tie_word_embeddings=True)
    keys = ("qweight", "qzeros", "scales")
    edit_tensors(
        folder, lambda saved: saved.update({f"lm_head.{key}": saved[f"{O_PROJ}.{key}"].clone() for key in keys})
    )
    decoder, x = load(folder), torch.randn(3, 64)
    torch.testing.assert_close(decoder.lm_head(x), decoder.layers[0].attention.o_proj.matmul(x))


@pytest.mark.parametrize(
    ("writer", "name", "change", "message"),
    [
        ("awq", "qzeros", None, f"no tensor {O_PROJ}.qzeros"),
        ("awq", "qweight", lambda each: each.T, r"qweight has shape \[8, 64\]"),
        ("awq", "qweight", lambda each: each.float(), "holds float32, but config.json calls for int32"),
        ("awq", "scales", lambda each: each[0], "does not suit 64 outputs"),
        ("gptq", "g_idx", lambda each: each + 1, "groups that are not among the 2"),
        ("gptq", "qweight", lambda each: each[:5], "does not suit"),
        ("w4a16", "weight_shape", lambda each: each - 1, r"has shape \[63, 63\]"),
        ("fp8", "weight_scale_inv", None, "holds float8_e4m3fn"),
        ("fp8", "weight_scale_inv", lambda each: each[:1], "does not suit"),
        (
            "nvfp4",
            "weight_global_scale",
            None,
            r"weight_scale has shape \[64, 4\], but config.json calls for \[64, 2\]",
        ),
        ("nvfp4", "weight_global_scale", lambda each: each * 0, "weight_global_scale is 0.0, which is no scale"),
        ("modelopt-nvfp4", "weight_scale", lambda each: each.view(torch.uint8), "weight_scale holds uint8"),
        ("modelopt-nvfp4", "weight_scale_2", lambda each: each.repeat(2), "does not suit"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda each: each[:-3], "cannot be read"),
        ("llm-int8", "weight_format", lambda each: each + 2, "tiled layout"),
    ],
)
def test_a_damaged_module_is_named(tmp_path, writer, name, change, message):
    (folder, _), key = save_pair(tmp_path, writer), f"{O_PROJ}.{name}"
    edit_tensors(folder, lambda saved: saved.update({key: change(saved[key])}) if change else saved.pop(key))
    with pytest.raises(StartError, match=message):
        load(folder)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("writer", ["awq-64", "gptq", "w8a8", "nf4", "fp8", "nvfp4", "mxfp4"])
def test_the_memory_that_is_reckoned_is_what_is_held(tmp_path, writer, ranks):
    folder, _ = save_pair(tmp_path, writer)
    shape = config_of(folder)
    form = footprint.with_layer_share(quantization_config.read(folder), source(folder).headers, shape)
    parts = [part for matrix in matrices(folder, TensorParallelRank(0, ranks)) for part in matrix.weights]
    reckoned = tensor_parallel.weight_bytes(tensor_parallel.local(shape, ranks), 4, 0, form)
    assert reckoned == sum(map(held_bytes, parts))
