"""A tiny checkpoint of each vision family, with a tokenizer and a processor, and transformers' own answers for it."""

import base64
import copy
import io
import json
import random
import sys
from importlib import import_module
from typing import NamedTuple

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, ProcessorMixin, TokenizersBackend

from tests.engine.models import first_class

MERGES = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]  # of line breaks, so that an image's text can merge with what stands around it
EOS = 256 + len(MERGES)
FIRST, SECOND, THIRD = range(EOS + 2, EOS + 5)  # the ids of a family's own tokens
TEXT = first_class.SIZES | {"head_dim": 16, "max_position_embeddings": 4096, "eos_token_id": EOS}
TEMPLATE = """{% for message in messages %}<turn>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
{% if part.type == 'text' %}{{ part.text }}{% else %}PLACEHOLDER{% endif %}{% endfor %}{% endif %}<eos>{% endfor %}\
{% if add_generation_prompt %}<turn>assistant{% endif %}"""


class Kind(NamedTuple):
    text: dict
    tower: dict
    whole: dict
    tokens: dict  # by the name under which the processor asks the tokenizer for each
    placeholder: str
    image_processor: str
    settings: dict
    processor: str  # its module and its class
    processor_settings: dict


def mrope(*section, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(section), **more}}


def qwen(text, tower, processor):
    return Kind(
        text,
        {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 64}
        | {"patch_size": 4, **tower},
        {"image_token_id": FIRST, "vision_start_token_id": SECOND, "vision_end_token_id": THIRD, "video_token_id": 299},
        {
            "image_token": "<|image_pad|>",
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
        },
        "<|vision_start|><|image_pad|><|vision_end|>",
        "Qwen2VLImageProcessorPil",
        {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
        processor,
        {"video_processor": None},
    )


def idefics3(model_type, name, **more):
    return Kind(
        {"model_type": "llama"},
        TOWER | {"image_size": 16},
        {"image_token_id": FIRST, "scale_factor": 2, "pad_token_id": 0},
        {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "end": "<end_of_utterance>"},
        "<image>",
        f"{name}ImageProcessorPil",
        {"size": {"longest_edge": 44}, "max_image_size": {"longest_edge": 16}},
        f"{model_type}.{name}Processor",
        {"image_seq_len": 4, **more},
    )


TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2, "patch_size": 4}
QWEN_3 = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
QWEN_3_5 = first_class.DELTA_NET | mrope(2, 1, 1, partial_rotary_factor=0.25)
QWEN_3_PROCESSOR = "qwen3_vl.Qwen3VLProcessor"
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4, "sliding_window": 20}
GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
KINDS = {
    "qwen2_5_vl": qwen(
        mrope(2, 3, 3), {"window_size": 16, "fullatt_block_indexes": [1]}, "qwen2_5_vl.Qwen2_5_VLProcessor"
    ),
    "qwen3_vl": qwen(mrope(4, 2, 2) | {"num_hidden_layers": 3}, QWEN_3, QWEN_3_PROCESSOR),
    "qwen3_vl_moe": qwen(mrope(4, 2, 2) | first_class.EXPERTS | {"num_hidden_layers": 3}, QWEN_3, QWEN_3_PROCESSOR),
    "qwen3_5": qwen(QWEN_3_5, {"num_position_embeddings": 16}, QWEN_3_PROCESSOR),
    "qwen3_5_moe": qwen(
        QWEN_3_5 | first_class.EXPERTS | {"shared_expert_intermediate_size": 64},
        {"num_position_embeddings": 16},
        QWEN_3_PROCESSOR,
    ),
    "gemma3": Kind(
        WINDOWS | {"query_pre_attn_scalar": 16},
        TOWER | {"image_size": 48, "vision_use_head": False},
        {"image_token_index": FIRST, "boi_token_index": SECOND, "eoi_token_index": THIRD, "mm_tokens_per_image": 36},
        GEMMA_TOKENS,
        "<boi>",
        "Gemma3ImageProcessorPil",
        {"size": {"width": 48, "height": 48}},
        "gemma3.Gemma3Processor",
        {"image_seq_length": 36},
    ),
    "gemma4": Kind(
        first_class.GEMMA_4
        | {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 2}
        | {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6}
        | {"per_layer_config": {index: {"head_dim": 32, "num_key_value_heads": 1} for index in (1, 3, 5)}},
        TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 160}
        | {"pooling_kernel_size": 2, "standardize": True},
        {"image_token_id": FIRST, "boi_token_id": SECOND, "eoi_token_id": THIRD},
        GEMMA_TOKENS | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
        "<soft>",
        "Gemma4ImageProcessorPil",
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        "gemma4.Gemma4Processor",
        {"feature_extractor": None, "video_processor": None},
    ),
    "mistral3": Kind(
        {"model_type": "mistral"},
        TOWER | {"head_dim": 8, "image_size": 64},
        {"image_token_index": FIRST},
        {"image_token": "[IMG]", "row_end": "[IMG_BREAK]", "image_end": "[IMG_END]"},
        "[IMG]",
        "PixtralImageProcessorPil",
        {"patch_size": 4, "size": {"longest_edge": 64}},
        "pixtral.PixtralProcessor",
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
    "idefics3": idefics3("idefics3", "Idefics3"),
    "smolvlm": idefics3("smolvlm", "SmolVLM", video_processor=None),
}
# These have M-RoPE, recurrent states, both kinds of two-way attention, and crops. A server runs the deep stack.
SAMPLE = ("qwen3_5", "gemma3", "gemma4", "idefics3")


def new_tokenizer(kind):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", "<turn>", *kind.tokens.values()])
    backend.add_special_tokens([f"<unused{id}>" for id in range(backend.get_vocab_size(), first_class.VOCABULARY)])
    template = TEMPLATE.replace("PLACEHOLDER", kind.placeholder)
    named = {"eos_token": "<eos>", "pad_token": "<eos>", "extra_special_tokens": kind.tokens}
    return TokenizersBackend(tokenizer_object=backend, chat_template=template, **named)


def image_processor(kind):
    return getattr(transformers, kind.image_processor)(**copy.deepcopy(kind.settings))


def save(folder, model_type):
    kind = copy.deepcopy(KINDS[model_type])
    config = AutoConfig.for_model(model_type, text_config=TEXT | kind.text, vision_config=kind.tower, **kind.whole)
    torch.manual_seed(0)
    net = AutoModelForImageTextToText.from_config(config)
    for name, tensor in net.state_dict().items():  # norms and gates of 0 or 1 would hide a mistake
        is_factor = tensor.dim() < 2 and "bias" not in name
        tensor.normal_(0.6 if is_factor else 0.0, 0.2)
    net.save_pretrained(folder)
    if model_type == "gemma3":  # as Google publishes it
        tensors = load_file(file := folder / "model.safetensors").items()
        save_file({name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors}, file)
    new_tokenizer(kind).save_pretrained(folder)
    settings = json.loads(image_processor(kind).to_json_string())
    if model_type == "gemma4":  # as transformers 5 saves it
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def noise(width, height, seed=0):
    """Blocks of random colours, which stay different at any scale."""
    blocks = Image.frombytes("RGB", (7, 7), random.Random(f"{width} {height} {seed}").randbytes(7 * 7 * 3))
    return blocks.resize((width, height), Image.Resampling.NEAREST)


def data_url(image):
    file = io.BytesIO()
    image.save(file, "png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def messages(parts):
    """One user's turn, from texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def new_processor(kind):
    """transformers' own, without the parts for video and audio, which need torchvision."""
    model_type, name = kind.processor.split(".")
    with pytest.MonkeyPatch.context() as patch:
        pixtral = "transformers.models.pixtral.image_processing"
        patch.setitem(sys.modules, f"{pixtral}_pixtral", import_module(f"{pixtral}_pil_pixtral"))
        module = import_module(f"transformers.models.{model_type}.processing_{model_type}")
        patch.setattr(module, "num2words", str, raising=False)
        patch.setattr(ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
        parts = {"image_processor": image_processor(kind), "tokenizer": new_tokenizer(kind)}
        return getattr(module, name)(**parts, **kind.processor_settings)


class Answer(NamedTuple):
    prompt: list
    ids: list
    logprobs: list


class Reference:
    """transformers' processor, and its `generate` with eager attention in float32."""

    def __init__(self, folder, model_type):
        self.processor = new_processor(KINDS[model_type])
        self.net = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        self._answers = {}

    def inputs(self, parts):
        text = self.processor.tokenizer.apply_chat_template(messages(parts), tokenize=False, add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def answer(self, parts, tokens, **options):
        key = json.dumps([messages(parts), tokens, options])
        if key not in self._answers:
            self._answers[key] = self._generate(self.inputs(parts), tokens, options)
        return self._answers[key]

    def _generate(self, inputs, tokens, options):
        options = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0} | options
        self.net.model.rope_deltas = None  # Qwen would carry over the last prompt's
        output = self.net.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        prompt = inputs["input_ids"][0].tolist()
        ids = output.sequences[0, len(prompt) :].tolist()
        return Answer(prompt, ids, torch.cat(output.logits).log_softmax(-1)[range(tokens), ids].tolist())
