"""ROPE_SCALING, ROPE_FACTOR and dynamic NTK scaling, against transformers."""

import random

import pytest

from mainstay.engine.protocol.errors import StartError
from tests.engine.checkpoints import Oracle, real_engine
from tests.engine.fakes import ids, run, submit
from tests.engine.gguf_files import save_gguf
from tests.engine.loader.test_checkpoints import LLAMA3, edit_config
from tests.engine.models.test_families import GEMMA3
from tests.engine.starting import save_model, start

ORIGINAL = 16
FACTOR = 4.0
CONTEXT = int(ORIGINAL * FACTOR)
THETA = 500.0
TEXT = random.Random(0).choices(range(300), k=CONTEXT)
DYNAMIC = {"rope_type": "dynamic", "factor": FACTOR, "rope_theta": THETA}
SETTINGS = {"ROPE_SCALING": "dynamic", "ROPE_FACTOR": FACTOR}


def save(folder, rope, family="llama"):
    if family == "llama":
        return save_model(folder, max_position_embeddings=ORIGINAL, rope_parameters=rope)
    by_layer_type = {"rope_parameters": GEMMA3["rope_parameters"] | {"full_attention": rope}}
    return save_model(folder, family=family, max_position_embeddings=ORIGINAL, **GEMMA3 | by_layer_type)


def expected(folder, prompt, tokens):
    """transformers' greedy tokens without a cache. Past the original length, it has seen the whole context first."""
    short, long = Oracle(folder), Oracle(folder)
    long.logprobs(TEXT)
    sequence = list(prompt)
    for _ in range(tokens):
        sequence.append(int((short if len(sequence) <= ORIGINAL else long).logprobs(sequence)[-1].argmax()))
    return sequence[len(prompt) :]


@pytest.mark.parametrize(
    ("family", "model_impl", "from_settings"),
    [
        ("llama", "native", False),
        ("llama", "native", True),
        ("gemma3_text", "native", True),
        pytest.param("llama", "transformers", False, marks=pytest.mark.slow),
        pytest.param("gemma3_text", "transformers", True, marks=pytest.mark.slow),
    ],
)
def test_dynamic_scaling_is_the_same_in_any_batch_chunk_and_cache(tmp_path, family, model_impl, from_settings):
    dynamic = save(tmp_path / "dynamic", DYNAMIC, family)
    cases = [(TEXT[:size], expected(dynamic, TEXT[:size], new)) for size, new in [(9, 7), (13, 9), (17, 4), (58, 5)]]
    if from_settings:
        started = start(
            save(tmp_path / "plain", {"rope_theta": THETA}, family), MAINSTAY_MODEL_IMPL=model_impl, **SETTINGS
        )
    else:
        started = start(dynamic, MAINSTAY_MODEL_IMPL=model_impl)
    assert started.config.model_config.context_tokens == CONTEXT
    model = started.load()
    for step_tokens in (5, 256):
        engine = real_engine(model, page_tokens=8, step_tokens=step_tokens)
        for _ in range(2):  # the second time from cached pages
            results = run(engine, *(submit(prompt, len(answer)) for prompt, answer in cases))
            assert [ids(events) for events in results] == [answer for _, answer in cases]
    prompt, answer = cases[1]
    resumed = submit(prompt, len(answer))
    resumed.tokens += answer[:5]
    assert ids(run(real_engine(model), resumed)[0]) == answer[5:]


def test_dynamic_scaling_reaches_as_far_as_the_total_that_is_set(tmp_path):
    started = start(save(tmp_path, {"rope_theta": THETA}), ROPE_SCALING="dynamic", MAX_TOTAL_TOKENS=41)
    edit_config(tmp_path, rope_parameters=DYNAMIC | {"factor": 1.0})
    oracle = Oracle(tmp_path)
    oracle.logprobs(TEXT[:41])
    assert ids(run(real_engine(started.load()), submit(TEXT[:30], 10))[0]) == oracle.greedy(TEXT[:30], 10)


@pytest.mark.parametrize("settings", [{"ROPE_FACTOR": 4}, {"ROPE_FACTOR": "4.0", "ROPE_SCALING": "Linear"}], ids=str)
def test_linear_scaling_replaces_the_model_s_own_and_lengthens_the_context(tmp_path, settings, logs):
    started = start(save(tmp_path, LLAMA3 | {"rope_theta": THETA, "original_max_position_embeddings": 8}), **settings)
    edit_config(tmp_path, rope_parameters=DYNAMIC | {"rope_type": "linear"})
    started.assert_answers_as(Oracle(tmp_path), TEXT)
    assert started.config.model_config.context_tokens == CONTEXT
    assert [line["own"] for line in logs if "scaling is replaced" in line["event"]] == ["llama3"]
    with pytest.raises(StartError, match=f"the model's context is {CONTEXT}"):
        start(tmp_path, MAX_TOTAL_TOKENS=CONTEXT + 1, **settings)


def test_vllm_s_rope_options_give_yarn_and_another_base(tmp_path):
    options = {"SM_VLLM_ROPE_SCALING": '{"type": "yarn", "factor": 4.0}', "SM_VLLM_ROPE_THETA": 2 * THETA}
    started = start(save(tmp_path, {"rope_type": "default", "rope_theta": THETA}), **options)
    yarn = {"rope_type": "yarn", "factor": FACTOR, "original_max_position_embeddings": ORIGINAL}
    edit_config(tmp_path, rope_parameters=yarn | {"rope_theta": 2 * THETA}, max_position_embeddings=CONTEXT)
    started.assert_answers_as(Oracle(tmp_path), TEXT)
    assert started.config.model_config.context_tokens == CONTEXT
    for wrong in ('{"factor": 4}', '{"rope_type": "yarn"}', '{"rope_type": "linear", "factor": "4"}'):
        with pytest.raises(StartError, match="--rope-parameters needs"):
            start(tmp_path, MAINSTAY_ROPE_PARAMETERS=wrong)


def test_a_gguf_file_is_scaled_alike(tmp_path):
    folder = save(tmp_path / "model", {"rope_theta": THETA})
    tokenizer = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a", "b", "c"]}
    save_gguf(folder, tmp_path / "m.gguf", metadata=tokenizer | {"tokenizer.ggml.scores": [0.0, -1.0, -2.0]})
    plain, gguf = (start(model, **SETTINGS).config.model_config for model in (folder, tmp_path / "m.gguf"))
    assert (gguf.rotary, gguf.context_tokens) == (plain.rotary, CONTEXT)
