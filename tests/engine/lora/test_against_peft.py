"""Adapters in a real engine, beside peft."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import matmul
from mainstay.engine.kernels.cpu import library
from mainstay.engine.layers import mlp
from mainstay.engine.protocol.messages import PromptScores, Sampling, Started, Token
from mainstay.engine.worker.decode_graphs import DecodeGraphs
from tests.engine.checkpoints import Oracle, config_of, load, on_device, read, real_engine, save_tiny, source
from tests.engine.fakes import ids, run, samples_of, submit
from tests.engine.lora.peft_adapters import PeftOracle, stored, write_adapter

PROMPT = [(7 * index + 3) % 280 for index in range(37)]
TABLES = ["embed_tokens", "lm_head"]
EVERYTHING = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", *TABLES]
VARIANTS = {
    "plain": {},
    "some layers": {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
    "rsLoRA of a high rank": {"use_rslora": True, "r": 70, "spread": 0.05},
    "patterns": {"rank_pattern": {"k_proj": 9, r"layers\.1\..*": 1}, "alpha_pattern": {"proj": 99, "up_proj": 2.5}},
    "DoRA": {"use_dora": True},
    "tables": {"target_modules": TABLES},
    "DoRA on tables": {"target_modules": EVERYTHING, "use_dora": True},
    "a replaced head": {"modules_to_save": ["lm_head"]},
    "a replaced embedding": {"modules_to_save": ["embed_tokens"]},
    "a pickle": {"as_pickle": True},
}
TIED_VARIANTS = {
    "LoRA on the embedding": {"target_modules": ["embed_tokens"]},
    "tied LoRA": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "a replaced embedding": {"modules_to_save": ["embed_tokens"]},
    "both replaced": {"modules_to_save": TABLES},
    "replaced and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), attention_bias=True, intermediate_size=100)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return write_each(base, tmp_path_factory.mktemp("adapters"), VARIANTS)


@pytest.fixture(scope="module")
def oracles(base, adapters):
    return oracles_of(base, adapters)


def write_each(base, folder, variants):
    return {
        name: write_adapter(base, folder / str(seed), seed, **config)
        for seed, (name, config) in enumerate(variants.items())
    }


def oracles_of(base, adapters, **options):
    return {"base": Oracle(base)} | {name: PeftOracle(base, folder, **options) for name, folder in adapters.items()}


def requests_under(adapters, tokens=6, prompt=PROMPT, **fields):
    named = {"base": None} | {name: stored(folder) for name, folder in adapters.items()}
    sampling = Sampling(logprobs=True)
    return {name: submit(prompt, tokens, sampling, adapter=adapter, **fields) for name, adapter in named.items()}


def logprobs(events):
    scores = [score for event in events if isinstance(event, PromptScores) for score in event.logprobs]
    return scores + [event.logprob for event in events if isinstance(event, Token)]


def assert_as_peft(engine, adapters, oracles, tolerance=2e-3, **fields):
    """Run the base and all the adapters together. Each token must be peft's best, with peft's logprob."""
    requests = requests_under(adapters, score_prompt=True, **fields)
    answers = dict(zip(requests, run(engine, *requests.values()), strict=True))
    for name, events in answers.items():
        prompt = requests[name].tokens
        assert len(ids(events)) == requests[name].max_length - len(prompt), (name, events[-1])
        tokens = prompt + ids(events)
        wanted = oracles[name].logprobs(tokens)[:-1]
        assert ids(events) == wanted[len(prompt) - 1 :].argmax(-1).tolist(), name
        assert logprobs(events) == pytest.approx(wanted[range(len(wanted)), tokens[1:]].tolist(), abs=tolerance), name
    assert len({tuple(logprobs(events)) for events in answers.values()}) == len(answers)


def test_every_variant_mixed_in_one_batch_with_the_base(base, adapters, oracles, monkeypatch):
    replayed, replay = [], DecodeGraphs.run
    monkeypatch.setattr(DecodeGraphs, "run", lambda *given: (replayed.append(len(given[2])), replay(*given))[1])
    engine = real_engine(load(base), step_tokens=512, loras=16)
    assert_as_peft(engine, adapters, oracles)
    replayed.clear()
    assert_as_peft(engine, adapters, oracles)  # now all are loaded, and so start together
    assert not library.best() or set(replayed) == {len(adapters) + 1}


@pytest.mark.skipif(not library.best(), reason="only the compiled kernels sum in a fixed order")
def test_an_answer_is_the_same_to_the_bit_alone_and_in_any_batch(base, adapters):
    model = load(base, torch.float16)
    requests = requests_under(adapters, score_prompt=True)
    together = run(real_engine(model, step_tokens=29, loras=16), *requests.values())
    one_slot = real_engine(model, loras=1)
    assert [logprobs(run(one_slot, request)[0]) for request in requests.values()] == list(map(logprobs, together))
    assert logprobs(run(real_engine(model), requests["base"])[0]) == logprobs(together[0])


def test_samples_share_a_prompt_only_under_the_same_adapter(base, adapters, oracles):
    groups = {name: samples_of(request, 2) for name, request in requests_under(adapters).items()}
    samples = [(name, sample) for name, group in groups.items() for sample in group]
    answers = run(real_engine(load(base), loras=16), *(sample for _, sample in samples))
    for (name, _), events in zip(samples, answers, strict=True):
        wanted = oracles[name].logprobs(PROMPT + ids(events))[len(PROMPT) - 1 : -1].max(-1)
        assert ids(events) == wanted.indices.tolist(), name
        assert logprobs(events) == pytest.approx(wanted.values.tolist(), abs=2e-3), name
    cached = [event.cached_tokens for events in answers for event in events if isinstance(event, Started)]
    assert cached == [0, len(PROMPT) - 1] * len(groups)


def test_more_adapters_than_slots_with_overlap_and_preemption(base, adapters, oracles, monkeypatch):
    engine = real_engine(load(base), pages=22, page_tokens=4, step_tokens=16, overlap=True, loras=3)
    preempted, preempt = [], engine.scheduler.preempt
    monkeypatch.setattr(engine.scheduler, "preempt", lambda each: (preempted.append(each.adapter_slot), preempt(each)))
    assert_as_peft(engine, adapters, oracles, tokens=12)
    assert set(preempted) - {None}


def test_drafts_are_verified_under_their_own_adapter(base, adapters, monkeypatch):
    engine = real_engine(load(base), speculate=3, loras=16)
    drafting, forward = set(), engine.runner.forward

    def noting_drafts(chunks):
        drafting.update(chunk.sequence.adapter_slot for chunk in chunks if chunk.sequence.draft_tokens)
        return forward(chunks)

    monkeypatch.setattr(engine.runner, "forward", noting_drafts)
    some = {name: adapters[name] for name in ("plain", "DoRA on tables", "a replaced head")}
    requests = requests_under(some, tokens=24, bias={5: 50.0, 6: 50.0}).values()  # so that the answers repeat
    wanted = run(real_engine(load(base), loras=16), *requests)
    for events, without_drafts in zip(run(engine, *requests), wanted, strict=True):
        assert ids(events) == ids(without_drafts)
        assert logprobs(events) == pytest.approx(logprobs(without_drafts), abs=1e-4)
    assert drafting == {None, 0, 1, 2}


def test_torch_s_own_operators(base, adapters, oracles):
    hardware = Hardware(torch.device("cpu"), torch.float32, custom_kernels=False)
    model = on_device(read(config_of(base), source(base)), hardware, matmul.plain)
    assert_as_peft(real_engine(model, loras=16), adapters, oracles)


def test_the_transformers_back_end(base, adapters, oracles):
    model = on_device(read(config_of(base, model_impl="transformers"), source(base)))
    assert_as_peft(real_engine(model, loras=16), adapters, oracles)


def test_a_prefix_is_reused_only_under_the_adapter_that_computed_it(base, adapters, oracles):
    engine = real_engine(load(base), loras=1)  # so the two even have the same slot
    requests = requests_under({name: adapters[name] for name in ("plain", "DoRA")})
    for cached_tokens in (0, 32):
        for name, request in requests.items():
            [events] = run(engine, request)
            assert [event.cached_tokens for event in events if isinstance(event, Started)] == [cached_tokens]
            assert ids(events) == oracles[name].greedy(PROMPT, 6)


def test_tied_tables_are_untied_or_kept_tied_as_peft_does(tmp_path):
    base = save_tiny(tmp_path / "base", tie_word_embeddings=True)
    adapters = write_each(base, tmp_path, TIED_VARIANTS)

    def retrain_table(net):
        net.get_input_embeddings().weight.data *= 1.3

    adapters["another table"] = write_adapter(base, tmp_path / "x", prepare=retrain_table, target_modules=["lm_head"])
    engine = real_engine(load(base), loras=16)
    assert_as_peft(engine, adapters, oracles_of(base, adapters))
    with_own_table = [each for each in engine.runner.worker.adapters.residents.values() if each.replacements]
    assert len(with_own_table) == 3  # a copy of the base's own is not kept


def test_tables_that_were_cut_to_the_tokenizer_s_size(base, tmp_path):
    def resize(net):
        net.resize_token_embeddings(290)

    variants = {"replaced": {"modules_to_save": TABLES}, "DoRA": {"target_modules": TABLES, "use_dora": True}}
    adapters = write_each(base, tmp_path, {name: config | {"prepare": resize} for name, config in variants.items()})
    oracles = oracles_of(base, adapters, prepare=resize)
    resize(oracles["base"].net)
    assert_as_peft(real_engine(load(base), loras=2, vocab_size=290), adapters, oracles)


@pytest.mark.parametrize("method", ["bitsandbytes-nf4", "fp8"])
def test_a_quantized_base_is_adapted_as_its_dequantized_weights_are(base, adapters, method, tmp_path):
    tensors, reader = load_file(base / "model.safetensors"), source(base, method)
    for name, tensor in tensors.items():
        if name.endswith("proj.weight"):
            tensors[name] = reader.matrix(name.removesuffix(".weight"), *tensor.shape).dequantize()
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((base / "config.json").read_bytes())
    some = {name: adapters[name] for name in ("plain", "DoRA")}
    assert_as_peft(real_engine(load(base, quantize=method), loras=2), some, oracles_of(tmp_path, some))


def test_an_mlp_whose_width_was_reordered_for_its_quantization_groups(base, adapters, oracles, monkeypatch):
    monkeypatch.setattr(mlp, "order_by_group", lambda checkpoint, name, outputs, inputs: torch.randperm(inputs))
    assert_as_peft(real_engine(load(base), loras=1), {"DoRA": adapters["DoRA"]}, oracles)


def test_loading_leaves_later_threads_their_number_of_cores(base, adapters):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    engine = real_engine(load(base), loras=1)
    run(engine, submit([1], 1, adapter=stored(adapters["plain"])))
    with ThreadPoolExecutor(1) as later:
        threads = [
            each.submit(torch.get_num_threads).result() for each in (engine.runner.worker.adapters._thread, later)
        ]
    torch.set_num_threads(before)
    assert threads == [1, 3]


FAMILIES = {
    "phi3": {},  # whose projections are fused in the checkpoint
    "gemma2": {"head_dim": 16},  # which scales its embedding and caps its logits
    "gpt2": {"bos_token_id": 1, "eos_token_id": 2},  # whose matrices are saved transposed
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(family, tmp_path):
    base = save_tiny(tmp_path / "base", family=family, **FAMILIES[family])
    tables = ["wte" if family == "gpt2" else "embed_tokens", "lm_head"]
    variants = {"plain": {}, "DoRA": {"use_dora": True}, "tables": {"target_modules": tables, "use_dora": True}}
    adapters = write_each(base, tmp_path, variants)
    assert_as_peft(real_engine(load(base), loras=4), adapters, oracles_of(base, adapters))


def test_an_adapter_that_was_trained_beside_a_vision_tower_serves_text(tmp_path):
    base = save_tiny(tmp_path / "base", family="gemma3", head_dim=16)
    adapters = write_each(base, tmp_path, {"both": {"target_modules": ["q_proj", "down_proj"]}})
    assert any("vision_tower" in name for name in load_file(adapters["both"] / "adapter_model.safetensors"))
    assert_as_peft(real_engine(load(base), loras=1), adapters, oracles_of(base, adapters))
