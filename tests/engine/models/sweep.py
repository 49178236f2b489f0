"""Tries every causal model type of transformers, tiny and with random weights: each is served and right, or refused.

    python -m tests.engine.models.sweep [--write] [TYPE ...]

`--write` puts the result in docs/models.md.
"""

import argparse
import io
import json
import pickle
import random
import sys
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import structlog
import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mainstay.engine.models import families, generic
from mainstay.engine.models.transformers import skeleton, twin
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import PromptScores
from tests.engine.checkpoints import config_of, on_device, read, real_engine, source
from tests.engine.fakes import ids, run, submit

TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
DOCS = Path(__file__).parents[3] / "docs/models.md"
HEADING = "## Every type\n"
LAYERS = 6
PROMPTS = [random.Random(size).choices(range(3, 290), k=size) for size in (2, 21, 37)]
NEW_TOKENS = 3
# What a type's default config leaves out, and its published models have.
SWITCHES = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 3, "num_hidden_layers": LAYERS, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3, "num_hidden_layers": LAYERS},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3, "num_hidden_layers": LAYERS},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "d_model": 2048},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "num_experts_per_tok": 6, "n_shared_experts": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "phimoe": {"sliding_window": 4096},
    "qwen2_moe": {"use_sliding_window": True},
}


class Result(NamedTuple):
    outcome: str  # served, refused or wrong
    detail: str = ""


def tiny_config(model_type):
    """The type's default config as a decoder, with few layers if it allows that, and shrunk."""
    fields = AutoConfig.for_model(model_type, **SWITCHES.get(model_type, {})).to_dict()
    for name, value in (("is_decoder", True), ("is_encoder_decoder", False)):
        if "is_decoder" in fields:
            fields[name] = value
    config = skeleton.parse(json.dumps(fields))
    generic.describe(config)
    shrunk = json.loads(twin.config_json_of(config))
    shallow = json.dumps(_with_few_layers(shrunk))
    try:
        skeleton.build(shallow, "eager", "eager")
    except Exception:
        return skeleton.parse(json.dumps(shrunk))
    return skeleton.parse(shallow)


def _with_few_layers(fields):
    if "text_config" in fields:
        return fields | {"text_config": _with_few_layers(fields["text_config"])}
    count = next((name for name in ("num_hidden_layers", "n_layer", "num_layers") if name in fields), None)
    layers = fields.get(count, 0)
    if layers <= LAYERS or fields.get("num_kv_shared_layers"):
        return fields
    cut = {name: value[:LAYERS] for name, value in fields.items() if isinstance(value, list) and len(value) == layers}
    if fields.get("per_layer_config"):
        cut["per_layer_config"] = {key: own for key, own in fields["per_layer_config"].items() if int(key) < LAYERS}
    return fields | cut | {count: LAYERS}


def try_type(model_type, folder):
    if reason := generic.known_misfit(model_type):
        return Result("refused", reason)
    try:
        tiny_config(model_type).save_pretrained(folder)
        config = config_of(folder)
    except StartError as error:
        return Result("refused", str(error).partition("is not supported: ")[2] or str(error))
    except Exception as error:
        return Result("refused", f"transformers cannot build it from its default config ({type(error).__name__})")
    saved = json.dumps(AutoConfig.from_pretrained(folder).to_dict())
    unused = ("model.vision_tower", "model.multi_modal_projector") if model_type == "gemma3" else ()
    net = twin.eager_net(saved, unused if config.is_native else tuple(config.options["layout"]["unused"]), seed=7)
    net.save_pretrained(folder)
    try:
        model = _as_a_heal_finds_it(on_device(read(config, source(folder))))
    except StartError as error:
        return Result("refused", str(error))
    error = _error(model, net, config.long_rope_after)
    return Result("served") if error < 0.02 else Result("wrong", f"its logprobs are off by {error:.2g}")


def _as_a_heal_finds_it(model):
    """Pickled without its tensors, and read back."""
    file, tensors = io.BytesIO(), {}

    def set_aside(value):
        if isinstance(value, torch.Tensor):
            return id(tensors.setdefault(id(value), value))
        return None

    pickler = pickle.Pickler(file)
    pickler.persistent_id = set_aside
    pickler.dump(model)
    unpickler = pickle.Unpickler(io.BytesIO(file.getvalue()))
    unpickler.persistent_load = tensors.get
    return unpickler.load()


@torch.inference_mode()
def _error(model, net, long_rope_after):
    """How far the engine's prompt logprobs and greedy tokens are from those of transformers, one sequence at a time."""
    requests = [submit(prompt, NEW_TOKENS, score_prompt=True) for prompt in PROMPTS]
    errors = []
    for prompt, events in zip(PROMPTS, run(real_engine(model, pages=8, step_tokens=16), *requests), strict=True):
        tokens = prompt + ids(events)
        assert len(tokens) == len(prompt) + NEW_TOKENS, events
        logprobs = net(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, :-1].float().log_softmax(-1)
        chosen = logprobs[range(len(logprobs)), tokens[1:]]
        [scores] = [event.logprobs for event in events if isinstance(event, PromptScores)]
        errors += [chosen[: len(scores)] - torch.tensor(scores), (logprobs.amax(-1) - chosen)[len(scores) :]]
    return float(torch.cat(errors).abs().nan_to_num(torch.inf).max())


def section(results):
    def listed(types):
        return ", ".join(f"`{each}`" for each in types)

    served = [each for each, result in results.items() if result.outcome == "served"]
    refused = defaultdict(list)
    for model_type, result in results.items():
        if result.outcome == "refused":
            refused[result.detail.partition(" (")[0]].append(model_type)
    introduction = (
        f"`make sweep` writes this section. It builds each of the {len(results)} causal types of transformers"
        f" {transformers.__version__} tiny, with random weights, and has the engine batch and chunk three requests."
        f" These {len(served)} gave the logprobs and greedy tokens of eager transformers, and none gave wrong ones:"
    )
    rows = [f"| {reason[0].upper()}{reason[1:]} | {listed(types)} |" for reason, types in sorted(refused.items())]
    paragraphs = [textwrap.fill(text, 120, break_on_hyphens=False) for text in (introduction, listed(served))]
    return "\n\n".join([*paragraphs, "\n".join(["| Refused because | Types |", "|---|---|", *rows])])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = {}
    for model_type in arguments.types:
        with tempfile.TemporaryDirectory() as folder:
            try:
                results[model_type] = try_type(model_type, Path(folder))
            except Exception as error:
                results[model_type] = Result("wrong", repr(error)[:300])
        native = "natively" if model_type in families.FAMILIES else ""
        print(model_type, *results[model_type], native, flush=True)
    outcomes = [result.outcome for result in results.values()]
    print({outcome: outcomes.count(outcome) for outcome in ("served", "refused", "wrong")})
    if "wrong" in outcomes:
        sys.exit(1)
    if arguments.write:
        DOCS.write_text(f"{DOCS.read_text().partition(HEADING)[0]}{HEADING}\n{section(results)}\n")


if __name__ == "__main__":
    main()
