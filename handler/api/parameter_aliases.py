"""Reads a body's parameters as TGI, vLLM, llama.cpp or LMI would, so that none is dropped in silence.

Each may be at the top level or in `parameters`, under any of those servers' names for it. One that would change the
output and that the dialect cannot honour is refused by name. Keys that none of them knows are ignored.
"""

from collections.abc import Collection, Iterator

import msgspec

from mainstay.handler.api.body import Json
from mainstay.handler.api.cache_keys import LABELS, join_labels
from mainstay.handler.api.routes import prompt_keys
from mainstay.handler.errors import Invalid, SchemaError, Unsupported

# Names for one thing. A dialect reads it under the first that is a field of its own.
_SYNONYMS = (
    ("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"),
    ("min_tokens", "min_new_tokens"),
    ("stop", "stop_sequences"),
    ("stop_token_ids", "eos_token_id"),
    ("truncate_prompt_tokens", "truncate"),
    ("repetition_penalty", "repeat_penalty"),
    ("typical_p", "typ_p"),
    ("n", "n_cmpl", "num_return_sequences"),
)
_NAMES = {name: names for names in _SYNONYMS for name in names}
_LISTS = ("stop", "stop_token_ids")  # given twice, they are joined
# What those servers' clients send for "unset", where a dialect would take it for a value.
_UNSET: dict[str, object] = {"n_predict": -1, "grammar": "", "logit_bias": []}

_SAMPLER_ORDERS: tuple[object, ...] = (
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["top_k", "tfs_z", "typical_p", "top_p", "min_p", "temperature"],
    "edskypmxt",
    "edkypmxt",
    "dkypmxt",
)
# Each key that changes the output somewhere, with the values that ask for nothing. Those that only tune another, as
# `mirostat_tau` and `early_stopping` do, are left out: they do nothing while that one is off.
HARMLESS: dict[str, tuple[object, ...]] = {
    # TGI
    "decoder_input_details": (False,),
    "details": (False,),
    "guideline": ("",),
    "return_full_text": (False,),
    "tool_prompt": ("",),
    "top_n_tokens": (0,),
    "watermark": (False,),
    # OpenAI
    "audio": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logprobs": (False,),
    "modalities": (["text"],),
    "moderation": (),
    "n": (1,),
    "reasoning_effort": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "web_search_options": (),
    # vLLM
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "detokenize": (True,),
    "documents": ([],),
    "enable_thinking": (),
    "guided_whitespace_pattern": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "thinking_token_budget": (-1,),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama.cpp
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "image_data": ([],),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "reasoning_budget": (-1,),
    "reasoning_budget_tokens": (-1,),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": ([],),
    "return_tokens": (False,),
    "samplers": _SAMPLER_ORDERS,
    "system_prompt": ("",),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "thinking_budget_tokens": (-1,),
    "top_n_sigma": (-1, 0),
    "xtc_probability": (0,),
    # LMI, with what it hands on to transformers
    "bad_sequences": ([],),
    "bad_words_ids": ([],),
    "begin_suppress_tokens": ([],),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_length": (),
    "max_time": (),
    "min_length": (0, 1),
    "no_repeat_ngram_size": (0,),
    "num_beam_groups": (1,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": ([], {}),
    "stop_strings": ([],),
    "suppress_tokens": ([],),
}
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def wants_stream(body: Json) -> bool:
    """Tell whether a body asks for a stream. As on LMI, `parameters` counts where the top level is silent."""
    stream = body.get("stream")
    if stream is None and isinstance(body.get("parameters"), dict):
        stream = body["parameters"].get("stream")
    return stream is True


def gather(body: Json, fields: Collection[str]) -> Json:
    """Return what a body gives for a dialect's fields, under their names, and refuse what else it asks for."""
    prompts = [f"`{key}`" for key in prompt_keys() if body.get(key)]
    if len(prompts) > 1:
        raise Invalid(f"only one prompt may be given. Given: {', '.join(prompts)}")
    values: Json = {}
    paths: dict[str, str] = {}  # where in the body each value stood
    for path, key, value in _entries(body):
        names = (key, *_NAMES.get(key, ()))
        field = next((name for name in names if name in fields), None)
        if field is None:
            _refuse_unless_harmless(names, value)
            continue
        if key == "eos_token_id" and isinstance(value, int):
            value = [value]
        if key == "metadata" and not isinstance(value, dict):  # it can name nobody
            continue
        if field not in values or values[field] == value:
            values[field] = value
            paths[field] = path
        elif field in _LISTS:
            values[field] = _as_list(values[field]) + _as_list(value)
        elif field in LABELS:
            values[field] = join_labels(values[field], value)
        else:
            raise _contradiction(paths[field], path)
    has_both_limits = "max_completion_tokens" in values and "max_tokens" in values  # chat has a field for each
    if has_both_limits and values["max_completion_tokens"] != values["max_tokens"]:
        raise _contradiction(paths["max_completion_tokens"], paths["max_tokens"])
    for _, key, value in _entries(body):
        _apply_modifier(values, key, value)
    return values


def _apply_modifier(values: Json, key: str, value: object) -> None:
    """Apply a key that only modifies other parameters. It is refused only where it has something to modify."""
    if key == "repeat_last_n":
        if value == 0:
            values |= _NO_PENALTIES
        elif value != -1 and any(values.get(name, off) != off for name, off in _NO_PENALTIES.items()):
            raise Unsupported(key, "a penalty has no window, so leave it out or send -1")
    if key == "parse_tool_calls" and value is False and values.get("tools") and values.get("tool_choice") != "none":
        raise Unsupported(key, 'to get calls as text, send `"tool_choice": "none"`')


def _contradiction(earlier: str, later: str) -> Invalid:
    return Invalid(f"`{earlier}` and `{later}` mean the same, so they cannot differ", later)


def _entries(body: Json) -> Iterator[tuple[str, str, object]]:
    """Yield the path, key and value of all that is set, at the top level and then in `parameters`."""
    parameters = body.get("parameters")
    if not isinstance(parameters, dict | None):
        raise SchemaError(f"`parameters` must be an object. Given: {type(parameters).__name__}", "parameters")
    for prefix, level in (("", body), ("parameters.", parameters or {})):
        for key, value in level.items():
            if value is None or value == _UNSET.get(key):
                continue
            if key == "max_tokens" and level.get("max_completion_tokens") is not None:  # overruled, as on OpenAI
                continue
            if key == "stream" and level is not body and body.get("stream") is not None:  # the top level wins
                continue
            yield prefix + key, key, value


def _refuse_unless_harmless(names: tuple[str, ...], value: object) -> None:
    harmless = next((HARMLESS[name] for name in names if name in HARMLESS), None)
    if harmless is not None and value not in harmless:
        instead = f"leave it out or send {msgspec.json.encode(harmless[0]).decode()}" if harmless else ""
        raise Unsupported(names[0], instead)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
