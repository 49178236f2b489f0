"""Each family against transformers in float32, past its window and past its rotary's original length."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from mainstay.engine.attention.base import Span
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels import matmul
from mainstay.engine.loader.safetensors import SafetensorsReader
from mainstay.engine.models import families
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import PromptScores, Started
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig
from tests.engine.attention.ragged import LikeAGpu
from tests.engine.checkpoints import Oracle, config_of, load, on_device, read, real_engine, save_tiny
from tests.engine.fakes import ids, run, submit
from tests.engine.loader.test_checkpoints import LLAMA3, assert_matches_transformers

ORIGINAL = 32
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL, "rope_theta": 1000.0}
LONGROPE = {"short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5], "long_factor": [1.5, 2.0, 4.0, 8.0, 9.0, 20.0]}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 40, "sliding_window": 20}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
TINY = {
    "llama": {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
    "mistral": {"sliding_window": 20, "head_dim": 24, "rope_parameters": {"rope_theta": 1e6}},
    "ministral": {"sliding_window": 20, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2": QWEN_WINDOW | {"rope_parameters": YARN, "max_position_embeddings": ORIGINAL},
    "qwen3": QWEN_WINDOW | {"rope_parameters": YARN, "head_dim": 32, "tie_word_embeddings": True},
    "phi3": {
        "sliding_window": 50,
        "original_max_position_embeddings": ORIGINAL,
        "max_position_embeddings": 256,
        "rope_parameters": LONGROPE | {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75},
    },
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_tiny(tmp_path_factory.mktemp(name), family=name, **TINY[name]) for name in families.FAMILIES}


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_matches_transformers(folders, family):
    assert_matches_transformers(folders[family])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"sliding_window": 20, "max_window_layers": 0}),  # which counts for nothing without its switch
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}}),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.3}, "attention_bias": True}),
        ("mistral", {"sliding_window": None}),
        ("phi3", {}),
    ],
    ids=str,
)
def test_a_variant_matches_transformers(tmp_path, family, changes):
    assert_matches_transformers(save_tiny(tmp_path, family=family, **changes))


def as_transformers_4_wrote(config):
    if "text_config" in config:
        return config | {"text_config": as_transformers_4_wrote(config["text_config"])}
    config["torch_dtype"], rope = config.pop("dtype", None), config.pop("rope_parameters")
    if "sliding_attention" in rope:
        config |= {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"], "sliding_window_pattern": 2}
        rope = rope["full_attention"]
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if config["model_type"] == "phi3":
        rope = LONGROPE | {"type": "su"}
    elif rope["rope_type"] == "yarn":
        rope["type"] = rope.pop("rope_type")
    if config["model_type"] == "ministral":
        config["model_type"] = "mistral"
    else:
        config.pop("layer_types", None)
    return config | {"rope_scaling": None if rope.get("rope_type") == "default" else rope}


@pytest.mark.parametrize("family", families.FAMILIES)
def test_the_older_spelling_describes_the_same_model(folders, family, tmp_path):
    older = as_transformers_4_wrote(json.loads((folders[family] / "config.json").read_text()))
    (tmp_path / "config.json").write_text(json.dumps(older))
    old, new = (config_of(each) for each in (tmp_path, folders[family]))
    assert old == new


def test_yarn_lengthens_a_context_that_the_config_left_as_it_was(folders):
    assert config_of(folders["qwen2"]).context_tokens == 4 * ORIGINAL


@pytest.mark.parametrize("root", ["language_model.model.", "model.language_model."])
def test_gemma_3_is_found_beside_its_vision_tower_under_either_name(folders, tmp_path, root):
    saved = load_file(folders["gemma3"] / "model.safetensors")
    renamed = {name.replace("language_model.model.", root): tensor for name, tensor in saved.items()}
    assert f"{root}norm.weight" in renamed
    assert any("vision_tower" in name for name in renamed)
    save_file(renamed, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folders["gemma3"] / "config.json").read_bytes())
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    "scales", [{"post_": 1e5}, {"up_proj": 100, "down_proj": 1000}, {"up_proj": 300, "gate_proj": 300}], ids=str
)
def test_gemma_s_residual_and_mlp_may_outgrow_float16(tmp_path, scales):
    file = save_tiny(tmp_path, family="gemma3_text", **GEMMA3) / "model.safetensors"
    tensors = load_file(file)
    for part, scale in scales.items():
        tensors |= {name: each * scale for name, each in tensors.items() if part in name}
    save_file(tensors, file)
    saved = read(load(tmp_path).config, SafetensorsReader([str(file)]), TensorParallelRank())
    decoder = on_device(saved, LikeAGpu(torch.device("cpu"), torch.float16), pack=matmul.plain)
    prompt = list(range(40))
    [events] = run(real_engine(decoder, back_end="gather"), submit(prompt, 1, score_prompt=True))
    [scores] = [event.logprobs for event in events if isinstance(event, PromptScores)]
    assert scores == pytest.approx(Oracle(tmp_path).scores(prompt), abs=0.1)


@pytest.fixture(scope="module")
def crossing(folders):
    """Requests with one prefix, that stay short, cross the original length, start at it and start past it."""
    text, oracle = random.Random(1).choices(range(300), k=60), Oracle(folders["phi3"])
    sizes = [(17, 6), (25, 20), (ORIGINAL - 1, 2), (ORIGINAL, 4), (ORIGINAL + 1, 4), (60, 6)]
    return load(folders["phi3"]), [(text[:size], oracle.greedy(text[:size], new)) for size, new in sizes]


@pytest.mark.parametrize(
    "how",
    [{}, {"step_tokens": 1}, {"step_tokens": 7, "overlap": True}, {"overlap": True}, {"pages": 10, "overlap": True}],
    ids=str,
)
def test_longrope_switches_where_transformers_does(crossing, how):
    decoder, cases = crossing
    engine = real_engine(decoder, page_tokens=8, **how)
    for _ in range(2):  # the second time, pages of both kinds are cached
        results = run(engine, *(submit(prompt, len(answer)) for prompt, answer in cases))
        assert [ids(events) for events in results] == [answer for _, answer in cases]


def test_longrope_reaches_a_graph_s_inputs(crossing):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("this runs the interpreter")
    decoder, cases = crossing
    prompt, answer = cases[3]
    engine = real_engine(decoder, pages=4, step_tokens=ORIGINAL - 1, back_end="triton", overlap=True, graph_rows=(1,))
    assert ids(run(engine, submit(prompt, len(answer)))[0]) == answer


def test_longrope_shares_pages_only_among_sequences_of_one_kind(crossing):
    decoder, cases = crossing
    engine, cached = real_engine(decoder, page_tokens=8), []
    for prompt, answer in (cases[0], cases[-1], cases[-2], cases[2]):
        [events] = run(engine, submit(prompt, len(answer)))
        assert ids(events) == answer
        cached += [event.cached_tokens for event in events if isinstance(event, Started)]
    assert cached == [0, 0, 32, 16]


def test_longrope_resumes_on_either_side_of_the_switch(crossing):
    decoder, cases = crossing
    prompt, answer = cases[1]
    for done in (6, 7, 8, 12):
        request = submit(prompt, len(answer))
        request.tokens += answer[:done]
        assert ids(run(real_engine(decoder), request)[0]) == answer[done:]


class Ranks:
    """The collectives, among threads."""

    def __init__(self):
        self.met, self.given = threading.Barrier(2, timeout=120), [None, None]

    def all_reduce(self, rank, tensor):
        self.given[rank] = tensor
        self.met.wait()
        total = sum(self.given)
        self.met.wait()
        return total


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_split_over_two_ranks_matches_transformers(folders, family):
    folder, ranks, cpu = folders[family], Ranks(), Hardware(torch.device("cpu"), torch.float32)
    shape, prompt = config_of(folder), random.Random(0).choices(range(300), k=90)

    def logits(rank):
        saved = read(shape, SafetensorsReader([str(folder / "model.safetensors")]), TensorParallelRank(rank, 2))
        group = TensorParallelGroup()
        group.all_reduce = partial(ranks.all_reduce, rank)
        worker = Worker(on_device(saved, cpu), group, 1, lambda: None)
        worker.open(WorkerConfig("in-place", 32, 3, 96))
        worker.forward(Batch(prompt, [Span(0, 90, [2, 0, 1], use_long_rope=family == "phi3")], list(range(90))))
        return worker.logits(0, 90)

    with ThreadPoolExecutor(2) as threads:
        got = torch.cat(list(threads.map(logits, range(2))), -1).log_softmax(-1)
    torch.testing.assert_close(got, Oracle(folder).logprobs(prompt), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("config.json", {"model_type": "mamba"}, "'mamba' is not supported: its recurrent layers"),
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "code .* is never run"),
        ("config.json", {"model_type": "gemma3_text", "use_bidirectional_attention": True}, "both directions"),
    ],
)
def test_what_is_no_such_family_is_refused_in_a_line(tmp_path, name, saved, message):
    (tmp_path / name).write_text(json.dumps(saved))
    with pytest.raises(StartError, match=message) as raised:
        config_of(tmp_path)
    assert "\n" not in str(raised.value)


def test_code_that_comes_with_a_known_family_is_not_run(tmp_path):
    saved = {"model_type": "phi3", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    (tmp_path / "own.py").write_text("raise SystemExit")
    assert config_of(tmp_path).fused_projections
