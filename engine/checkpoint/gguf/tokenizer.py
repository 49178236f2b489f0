"""A GGUF model's tokenizer, which splits text as llama.cpp does.

transformers' own conversion drops the control tokens of DeepSeek's distills, splits SmolLM's digits wrongly and adds
tokens past the vocabulary, so only its tables are used.
"""

import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from mainstay.engine.checkpoint import generation_config
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_info import ModelInfo

Fields = dict[str, Any]

_DIGITS_APART = ("smollm", "starcoder", "refact")
_AS_GPT2 = ("gpt-2", *_DIGITS_APART)
# These take a word that is in the vocabulary whole, whatever the merges say, and begin with BOS unless told not to.
_AS_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")
_COMPOSING = ("qwen2", "deepseek-r1-qwen")
# A file names one end token, where generation_config.json lists several.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>")
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_PADDING = re.compile(r"\[PAD\d+\]")


def read(metadata: Fields, vocab_size: int) -> tuple[Tokenizer, ModelInfo]:
    try:
        return _read(metadata, vocab_size)
    except StartError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise StartError(f"the GGUF file's tokenizer cannot be read: {error!r}") from error


def _read(metadata: Fields, vocab_size: int) -> tuple[Tokenizer, ModelInfo]:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if (kind := own.get("model")) not in ("gpt2", "llama"):
        raise StartError(f"the GGUF tokenizer {kind!r} is not supported; gpt2 and llama are")
    tokens = own["tokens"][:vocab_size]
    while _PADDING.fullmatch(tokens[-1]):
        tokens.pop()
    vocab = {token: id for id, token in reversed(list(enumerate(tokens)))}
    types = dict(zip(tokens, own.get("token_type") or [TokenType.NORMAL] * len(tokens), strict=False))
    defaults = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} if kind == "llama" else {}
    ids = {name: (defaults | own).get(f"{key}_token_id") for name, key in _SPECIAL.items()}
    special = {name: tokens[id] for name, id in ids.items() if id is not None and 0 <= id < len(tokens)}
    tokenizer = _byte_level(own, vocab) if kind == "gpt2" else _sentencepiece(own, vocab, types, special)

    controls = {token for token, type in types.items() if type in (TokenType.CONTROL, TokenType.UNKNOWN)}
    controls |= {token for token in _ENDS if types.get(token) == TokenType.USER_DEFINED}
    controls |= {special[name] for name in ("bos_token", "eos_token") if name in special}
    whole = [token for token, type in types.items() if token in controls or type == TokenType.USER_DEFINED]
    # Phi-3's tokens take the white space after them, and only its name says so.
    strips = kind == "llama" and re.search("phi-?3", str(own.get("general.name")), re.IGNORECASE) is not None
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=token in controls,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token in whole
        ]
    )
    if own.get("add_bos_token", kind == "llama" or own.get("pre") in _AS_LLAMA3) and "bos_token" in special:
        first = {"id": "bos", "ids": [ids["bos_token"]], "tokens": [special["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[first])

    ends = [ids["eos_token"], own.get("eot_token_id"), own.get("eom_token_id")]
    ends += [vocab[token] for token in _ENDS if token in controls]
    sampling = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    card = ModelInfo(
        sha=None,
        pipeline_tag=None,
        token_ids=len(tokens),
        eos_ids=frozenset(id for id in ends if id is not None and 0 <= id < len(tokens)),
        chat_template=own.get("tokenizer.chat_template"),
        special_tokens=special,
        tool_template=own.get("tokenizer.chat_template.tool_use"),
        sampling=generation_config.sampling_defaults(sampling),
    )
    return tokenizer, generation_config.with_end_of_turn(card, tokenizer)


def _byte_level(own: Fields, vocab: dict[str, int]) -> Tokenizer:
    first: list[pre_tokenizers.PreTokenizer]
    if (name := own.get("pre")) in _AS_GPT2:
        first = [pre_tokenizers.Digits(individual_digits=True)] if name in _DIGITS_APART else []
    elif name in GGUF_PRE_TOKENIZER_SPLITS:
        first = [pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[name]), "isolated")]
    else:  # a guess would serve, and answer worse with no sign of why
        known = ", ".join([*_AS_GPT2, *GGUF_PRE_TOKENIZER_SPLITS])
        raise StartError(f"the GGUF pre-tokenizer (tokenizer.ggml.pre) {name!r} is not supported; these are: {known}")
    merges = [tuple(merge.split(" ", 1)) for merge in own["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=name in _AS_LLAMA3))
    if name in _COMPOSING:  # as Qwen's own does, though llama.cpp does not
        tokenizer.normalizer = normalizers.NFC()
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name in _AS_GPT2)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(own: Fields, vocab: dict[str, int], types: dict[str, int], special: dict[str, str]) -> Tokenizer:
    scores = {token: own["scores"][id] for token, id in vocab.items() if types[token] == TokenType.NORMAL}
    if len(set(scores.values())) == 1:  # converted from a tokenizer.json, which has none
        scores = {token: -vocab[token] for token in scores}
    merges = generate_merges(vocab, scores)
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token=special.get("unk_token"), fuse_unk=True, byte_fallback=True)
    )
    prefixed = own.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)
    return tokenizer
