"""What the transformers back end refuses, and the models that are right only because it looks closely."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from mainstay.engine.models import generic
from mainstay.engine.models.transformers import proof, sharding, step
from mainstay.engine.protocol.errors import StartError
from tests.engine.checkpoints import Oracle, config_of, load, on_device, read, real_engine, save_tiny, source
from tests.engine.fakes import ids, run, submit
from tests.engine.models import first_class, sweep
from tests.engine.models.test_families import TINY

PROMPT = list(range(5, 65))


def saved_config(folder, model_type, **changes):
    AutoConfig.for_model(model_type, **changes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("t5", {}, "an encoder-decoder"),
        ("deepseek_v32", {}, "a sparse indexer"),
        ("vit", {}, "no causal language model"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bert", {"num_hidden_layers": 1}, "differs from transformers' own"),  # an encoder, unless it says otherwise
    ],
)
def test_a_model_that_is_not_served_gets_one_line_that_says_why(tmp_path, model_type, changes, reason):
    with pytest.raises(StartError, match=f"the model type '{model_type}' is not supported: .*{reason}") as raised:
        config_of(saved_config(tmp_path, model_type, **changes))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("roberta", {"is_decoder": True}),
        ("minimax", {"layer_types": ["full_attention", "linear_attention"]}),
        ("llama4_text", {"no_rope_layers": [1, 1]}),  # attention in blocks
        ("llama4_text", {"no_rope_layers": [0, 0]}),  # queries that grow from position 8,192 of the batch on
    ],
    ids=str,
)
def test_the_proof_alone_catches_a_fit_that_raises_nothing(tmp_path, monkeypatch, model_type, changes):
    monkeypatch.setattr(generic, "_objection", lambda config: None)
    with pytest.raises(StartError, match="differs from transformers' own"):
        config_of(saved_config(tmp_path, model_type, num_hidden_layers=2, **changes))


def test_a_mask_of_the_model_s_own_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(generic, "known_misfit", lambda model_type: None)
    with pytest.raises(StartError, match="mask or bias of its own"):
        config_of(saved_config(tmp_path, "doge", num_hidden_layers=1))


@pytest.mark.parametrize("lost", [{"sinks": None}, {"scale": 0.1}], ids=str)
def test_the_proof_catches_a_fault_of_ours(tmp_path, monkeypatch, lost):
    attend = step.Step.attend
    monkeypatch.setattr(step.Step, "attend", lambda self, call: attend(self, call._replace(**lost)))
    with pytest.raises(StartError, match="differs from transformers' own"):
        config_of(saved_config(tmp_path, "gpt_oss", num_hidden_layers=2))


def test_the_proof_catches_a_fault_that_a_models_multipliers_would_hide(tmp_path, monkeypatch):
    multipliers = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.0078125}
    folder = saved_config(tmp_path, "granite", num_hidden_layers=2, **multipliers)
    config_of(folder)
    attend = step.Step.attend
    monkeypatch.setattr(step.Step, "attend", lambda self, call: attend(self, call._replace(scale=0.0)))
    with pytest.raises(StartError, match="differs from transformers' own"):
        config_of(folder)


@pytest.mark.slow
def test_rounding_does_not_fail_a_deep_model_with_unscaled_scores(tmp_path):
    sizes = {"num_hidden_layers": 60, "hidden_size": 512, "hidden_size_per_layer_input": 0}
    folder = saved_config(tmp_path, "gemma4_text", attention_k_eq_v=True, **sizes)
    assert config_of(folder, world_size=2).options["split_blocks"] == ("attention", "mlp")


def test_a_block_that_cannot_be_split_stays_whole(tmp_path, monkeypatch):
    folder = saved_config(tmp_path, "olmo2", num_hidden_layers=2)  # which norms q and k across all heads
    assert config_of(folder, world_size=2).options["split_blocks"] == ("mlp",)
    monkeypatch.setattr(sharding, "_by_inputs", lambda linear, units, rank: sharding.Cut(1, (slice(0, units // 2),)))
    assert config_of(folder, world_size=2).options["split_blocks"] == ()


def test_a_router_that_tips_with_one_seed_leaves_no_block_whole(tmp_path, monkeypatch):
    error = proof.Proof.error
    seen = []

    def tipping(self, config, world_size):
        seen.append(self)
        tips = self is seen[0] and "experts" in config.options["split_blocks"]
        return 0.1 if tips else error(self, config, world_size)

    monkeypatch.setattr(proof.Proof, "error", tipping)
    config = config_of(saved_config(tmp_path, "mixtral", num_hidden_layers=1), world_size=2)
    assert config.options["split_blocks"] == ("attention", "experts")


@pytest.mark.parametrize("family", ["phi3", "gemma2", "gemma3", "qwen2"])
def test_a_native_family_gives_the_same_tokens_here(tmp_path, family):
    """That covers LongRoPE beside a short neighbour, both soft caps, a vision tower and windows."""
    folder = save_tiny(tmp_path, family=family, **TINY[family])
    model = on_device(read(config_of(folder, model_impl="transformers"), source(folder)))
    prompts, oracle = [PROMPT, PROMPT[:9], PROMPT[:28]], Oracle(folder)
    answers = run(real_engine(model, step_tokens=25), *(submit(prompt, 8) for prompt in prompts))
    assert not model.config.is_native
    assert list(map(ids, answers)) == [oracle.greedy(prompt, 8) for prompt in prompts]


def test_a_window_is_found_although_the_attention_is_not_told_of_it(tmp_path):
    config = config_of(saved_config(tmp_path, "phimoe", num_hidden_layers=1, sliding_window=1234))
    assert [shape.window for shape in config.rank_layers] == [1234]


def test_code_that_reads_a_value_on_the_host_gets_no_graph(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    tiny = partial(save_tiny, tmp_path, family="olmo2", eos_token_id=2)
    assert not load(tiny(rope_parameters=rope | {"alpha": 1000.0})).can_capture(())
    assert load(tiny(rope_parameters=rope)).can_capture(())  # without `alpha`, it is rewritten in a fixed form


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"return_dict": False, "output_router_logits": True, "output_hidden_states": True}),
        ("deepseek_v3", {"model_type": "kimi_k2"}),
    ],
    ids=["left by a trainer", "kimi_k2"],
)
def test_settings_that_change_no_logit_change_nothing(tmp_path, family, changes):
    file = first_class.save(tmp_path, family) / "config.json"
    reference = first_class.Reference(tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    model = load(tmp_path)
    assert not model.config.options["layout"]["waits_for_device"]
    reference.assert_greedy(PROMPT, ids(run(real_engine(model), submit(PROMPT, 4))[0]))


def test_stacked_experts_may_also_be_saved_one_by_one(tmp_path):
    file = first_class.save(tmp_path, "gemma4") / "model.safetensors"
    reference = first_class.Reference(tmp_path)
    tensors = load_file(file)
    stacks = [name.removesuffix(".down_proj") for name in tensors if name.endswith(".experts.down_proj")]
    assert stacks
    for path in stacks:
        gate, up = tensors.pop(f"{path}.gate_up_proj").chunk(2, 1)
        for name, stack in {"gate": gate, "up": up, "down": tensors.pop(f"{path}.down_proj")}.items():
            tensors |= {f"{path}.{index}.{name}_proj.weight": each.clone() for index, each in enumerate(stack)}
    save_file(tensors, file)
    reference.assert_greedy(PROMPT, ids(run(real_engine(load(tmp_path)), submit(PROMPT, 4))[0]))


def test_no_code_that_a_config_names_is_run(tmp_path):
    file = save_tiny(tmp_path, family="olmo2", eos_token_id=2) / "config.json"
    expected = Oracle(tmp_path).greedy(PROMPT, 4)
    named = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    named |= dict.fromkeys(("attn_implementation", "_attn_implementation"), "owner/kernel")
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    (tmp_path / "own.py").write_text("raise SystemExit")
    assert ids(run(real_engine(load(tmp_path)), submit(PROMPT, 4))[0]) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "no tensor model.norm.weight"),
        (lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.2.w3.weight"), "3 experts"),
        (lambda tensors: tensors.update({"model.layers.2.input_layernorm.weight": torch.ones(64)}), "no place for"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"has shape \[3\]"),
    ],
)
def test_a_checkpoint_that_differs_from_its_config_is_refused(tmp_path, change, message):
    file = first_class.save(tmp_path, "mixtral") / "model.safetensors"
    tensors = load_file(file)
    change(tensors)
    save_file(tensors, file)
    with pytest.raises(StartError, match=message):
        load(tmp_path)


SAMPLE = ["gpt2", "diffllama", "lfm2", "mamba2", "sarvam_moe"]


@pytest.mark.parametrize(
    "model_type",
    [*SAMPLE, *(pytest.param(each, marks=pytest.mark.slow) for each in sweep.TYPES[::6] if each not in SAMPLE)],
)
def test_a_type_fares_as_the_docs_say(tmp_path, model_type):
    served, _, refused = sweep.DOCS.read_text().partition(sweep.HEADING)[2].partition("| Refused because")
    outcome = sweep.try_type(model_type, tmp_path).outcome
    assert f"`{model_type}`" in {"served": served, "refused": refused, "wrong": ""}[outcome]
