"""GGUF files against the gguf library's own dequantizing, and against transformers on the checkpoint they came from."""

import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from mainstay.engine.checkpoint import footprint
from mainstay.engine.checkpoint.gguf import config, header
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels import matmul
from mainstay.engine.kernels.cpu.matmul import CpuMatmul
from mainstay.engine.layers.linear import Linear
from mainstay.engine.loader.gguf import GgufReader
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import PromptScores
from mainstay.engine.protocol.model_config import GgufLayout, GgufTensor
from mainstay.engine.quantization.gguf_blocks import BLOCK_TYPES
from mainstay.engine.quantization.weight import Codes
from tests.engine.checkpoints import Oracle, on_device, read, real_engine, save_tiny
from tests.engine.fakes import ids, run, submit
from tests.engine.gguf_files import save_gguf
from tests.engine.models.test_families import GEMMA3, TINY, YARN
from tests.engine.quantization.compare import held_bytes

# What a GGUF file can say: Gemma's scale follows from its heads.
FAMILIES = {
    "llama": TINY["llama"] | {"attention_bias": True, "mlp_bias": True},
    "mistral": TINY["mistral"],
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "phi3": TINY["phi3"] | {"original_max_position_embeddings": 95},
    "gemma2": TINY["gemma2"] | {"query_pre_attn_scalar": 24},
    "gemma3_text": GEMMA3 | {"query_pre_attn_scalar": 24, "num_hidden_layers": 6, "layer_types": None},
}


def opened(files):
    found = header.read(files)
    shape = config.describe(found)
    return shape, config.layout(found, shape)


def load_gguf(files):
    shape, layout = opened(files)
    return on_device(
        read(shape, GgufReader(layout), TensorParallelRank()), Hardware(torch.device("cpu"), torch.float32)
    )


def assert_serves_as(files, oracle):
    prompt = random.Random(0).choices(range(300), k=90)
    [events] = run(real_engine(load_gguf(files), step_tokens=40), submit(prompt, 12, score_prompt=True))
    [scores] = [event.logprobs for event in events if isinstance(event, PromptScores)]
    assert scores == pytest.approx(oracle.scores(prompt), abs=1e-3)
    assert ids(events) == oracle.greedy(prompt, 12)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(tmp_path, family):
    folder = save_tiny(tmp_path, family=family, **FAMILIES[family])
    assert_serves_as(save_gguf(folder, tmp_path / "m.gguf"), Oracle(folder))


def mixed(name):
    kinds = {"token_embd": "Q8_0", "attn_q": "Q4_0", "attn_k": "Q4_0", "attn_v": "Q5_1", "ffn_up": "F16"}
    return kinds.get(name.split(".")[-2], "Q4_1")


def test_a_split_file_of_mixed_types_matches_its_dequantized_weights(llama, tmp_path):
    files, oracle = save_gguf(llama, tmp_path / "m.gguf", mixed, tensors_a_part=8), Oracle(llama)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weight in oracle.net.state_dict().items():
        if weight.ndim == 2:
            kind = gguf.GGMLQuantizationType[mixed(names.get_name(name, try_suffixes=(".weight",)))]
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    assert len(files) == 3
    assert_serves_as(files, oracle)


def test_the_estimate_of_memory_is_what_the_weights_take(llama, tmp_path):
    shape, layout = opened(save_gguf(llama, tmp_path / "m.gguf", mixed))
    saved = read(shape, GgufReader(layout), TensorParallelRank())
    linears = [module for module in saved.modules() if isinstance(module, Linear)]
    held = sum(map(held_bytes, (saved.embedding.weight, *(weight for linear in linears for weight in linear.weights))))
    assert tensor_parallel.weight_bytes(shape, 2, 2, footprint.of_gguf(layout)) == pytest.approx(held, rel=1e-3)


def one_matrix(tmp_path, name, rows, inputs):
    file = tmp_path / "blocks"
    file.write_bytes(b"\0" * 32 + rows.tobytes())
    tensor = GgufTensor(str(file), 32, name, (len(rows), inputs), rows.shape[1])
    return GgufReader(GgufLayout({"output.weight": tensor}))


def random_rows(name, outputs, inputs):
    """Returns any bytes whose scales are finite, and the weights that the library makes of them."""
    kind = gguf.GGMLQuantizationType[name]
    weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = outputs * inputs // weights
    blocks = np.random.default_rng(0).integers(0, 256, (3 * count, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
    usable = np.flatnonzero((np.abs(values) < 1e12).all(1))[:count]
    return blocks[usable].reshape(outputs, -1), torch.from_numpy(values[usable]).view(outputs, inputs)


@pytest.mark.parametrize("name", [*BLOCK_TYPES, "BF16", "NVFP4"])
def test_any_bits_of_a_type_mean_exactly_what_the_library_says(tmp_path, name):
    rows, wanted = random_rows(name, 1030, 256)
    got = one_matrix(tmp_path, name, rows, 256).matrix("lm_head", 1030, 256, slice(3, 1029), slice(128, 256))
    assert isinstance(got, Codes) == (name in BLOCK_TYPES)
    assert (got.pack().dequantize() if isinstance(got, Codes) else got.float()).equal(wanted[3:1029, 128:])


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_kernel_has_exactly_the_librarys_weights_on_ranks_that_cut_super_blocks(build, tmp_path, name):
    rows, wanted = random_rows(name, 20, 1280)
    reader = one_matrix(tmp_path, name, rows, 1280)
    for columns in (TensorParallelRank(rank, 4).shard(1280) for rank in (1, 2)):
        weight = reader.matrix("lm_head", 20, 1280, columns=columns).pack()
        assert CpuMatmul([weight], None, torch.float32, False)(torch.eye(320)).T.equal(wanted[:, columns])


LARGER = {"IQ2_XS": 1.17, "TQ1_0": 1.34, "IQ1_M": 1.7, "IQ1_S": 1.74}


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_type_takes_about_its_size_on_disk(tmp_path, name):
    outputs, inputs, allowed = 32, 11008, LARGER.get(name, 1.15)  # Llama 2's MLP, which four ranks cut in super-blocks
    rows, _ = random_rows(name, outputs, inputs)
    reader = one_matrix(tmp_path, name, rows, inputs)
    whole = reader.matrix("lm_head", outputs, inputs).pack()
    assert 8 * held_bytes(whole) == footprint.GGUF_BITS[name] * outputs * inputs
    assert held_bytes(whole) <= allowed * rows.nbytes
    shards = [
        reader.matrix("lm_head", outputs, inputs, columns=TensorParallelRank(rank, 4).shard(inputs))
        for rank in range(4)
    ]
    packed = [matmul.packed([shard.pack()], None, Hardware(torch.device("cpu"), torch.float32)) for shard in shards]
    held = sum(each.nbytes for shard in packed for key, each in shard.tensors().items() if "codebook" not in key)
    assert held <= allowed * rows.nbytes


def test_a_type_that_the_library_cannot_read_is_named(tmp_path):
    with pytest.raises(StartError, match="the GGUF type Q8_K is not supported"):
        one_matrix(tmp_path, "Q8_K", np.zeros((1, 292), np.uint8), 256).matrix("lm_head", 1, 256)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "'mamba' is not supported; these are: llama, qwen2"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"llama.expert_count": 8}, "mixture of experts"),
        ({"llama.block_count": None}, "has no block_count"),
        ({"llama.block_count": "two"}, "metadata cannot be read"),
        ({"llama.block_count": 3}, "has no tensor blk.2"),
        ({"llama.block_count": 1}, "9 tensors that its metadata leaves no place for"),
        ({"llama.feed_forward_length": 128}, r"has shape \[64, 96\], but the GGUF metadata calls for \[64, 128\]"),
        ({"llama.rope.dimension_count": 8}, "rotates 8 of a head's 16"),
        ({"split.count": 2}, "is one of 2 parts"),
    ],
    ids=str,
)
def test_metadata_that_cannot_be_honoured_is_refused(llama, tmp_path, metadata, message):
    with pytest.raises(StartError, match=message) as raised:
        load_gguf(save_gguf(llama, tmp_path / "m.gguf", metadata=metadata))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("kept", [0, 10, 300, 2000, -100])
def test_a_cut_file_is_refused(llama, tmp_path, kept):
    [file] = map(Path, save_gguf(llama, tmp_path / "m.gguf"))
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(StartError, match=r"m\.gguf is not a whole GGUF file"):
        opened([str(file)])


def test_the_footprint_knows_each_block_type():
    assert footprint.GGUF_BITS.keys() == BLOCK_TYPES.keys()


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_qwen_has_its_window_on_the_layers_named_and_else_a_context_that_ends_there(tmp_path, family):
    window = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    folder = save_tiny(tmp_path, family=family, **window)
    assert opened(save_gguf(folder, tmp_path / "m.gguf"))[0].context_tokens == 20
    named = {f"{family}.attention.sliding_window_pattern": [False, True]}
    assert_serves_as(save_gguf(folder, tmp_path / "m.gguf", metadata=named), Oracle(folder))


@pytest.mark.parametrize(
    ("name", "base", "window", "context"),
    [
        ("mistralai_mistral-7b-instruct-v0.1", 1e4, 4096, 32768),
        ("Mistral 7B v0.1", 1e4, 4096, 32768),
        ("zephyr-7b-beta", 1e4, 0, 4096),
        ("mistralai_mistral-7b-instruct-v0.2", 1e6, 0, 32768),
    ],
)
def test_a_mistral_whose_file_names_no_window(llama, tmp_path, name, base, window, context):
    sizes = {"embedding_length": 4096, "feed_forward_length": 14336, "context_length": 32768, "rope.freq_base": base}
    sizes |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    metadata = {f"llama.{key}": value for key, value in sizes.items()} | {"general.name": name}
    shape, _ = opened(save_gguf(llama, tmp_path / "m.gguf", metadata=metadata))
    assert (shape.window(0), shape.window(1), shape.context_tokens) == (window, window, context)
