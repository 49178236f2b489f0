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
_WITH_NFC = ("qwen2", "deepseek-r1-qwen")
# A file names one EOS token, where generation_config.json lists several.
_EOS_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>")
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
    """Return the tokenizer, and with it the model's special tokens, chat templates and sampling defaults."""
    try:
        return _read(metadata, vocab_size)
    except StartError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise StartError(f"the GGUF file's tokenizer cannot be read: {error!r}") from error


def _read(metadata: Fields, vocab_size: int) -> tuple[Tokenizer, ModelInfo]:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if (kind := fields.get("model")) not in ("gpt2", "llama"):
        raise StartError(f"the GGUF tokenizer {kind!r} is not supported; gpt2 and llama are")
    is_sentencepiece = kind == "llama"
    if is_sentencepiece:
        fields = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | fields

    tokens = fields["tokens"][:vocab_size]
    while _PADDING.fullmatch(tokens[-1]):
        tokens.pop()
    vocab = {token: id for id, token in reversed(list(enumerate(tokens)))}  # of equal tokens, the first wins
    types = dict(zip(tokens, fields.get("token_type") or [TokenType.NORMAL] * len(tokens), strict=False))
    special_ids = {name: fields.get(f"{key}_token_id") for name, key in _SPECIAL.items()}
    special = {name: tokens[id] for name, id in special_ids.items() if id is not None and 0 <= id < len(tokens)}
    controls = _control_tokens(types, special)

    tokenizer = _sentencepiece(fields, vocab, types, special) if is_sentencepiece else _byte_level(fields, vocab)
    tokenizer.add_tokens(_added_tokens(fields, types, controls))
    adds_bos = fields.get("add_bos_token", is_sentencepiece or fields.get("pre") in _AS_LLAMA3)
    if adds_bos and "bos_token" in special:
        bos = {"id": "bos", "ids": [special_ids["bos_token"]], "tokens": [special["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[bos])

    eos_ids = [special_ids["eos_token"], fields.get("eot_token_id"), fields.get("eom_token_id")]
    eos_ids += [vocab[token] for token in _EOS_TOKENS if token in controls]
    sampling = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    info = ModelInfo(
        sha=None,
        pipeline_tag=None,
        vocab_size=len(tokens),
        eos_ids=frozenset(id for id in eos_ids if id is not None and 0 <= id < len(tokens)),
        chat_template=fields.get("tokenizer.chat_template"),
        special_tokens=special,
        tool_template=fields.get("tokenizer.chat_template.tool_use"),
        sampling=generation_config.sampling_defaults(sampling),
    )
    return tokenizer, generation_config.with_end_of_turn(info, tokenizer)


def _control_tokens(types: dict[str, int], special: dict[str, str]) -> set[str]:
    controls = {token for token, type in types.items() if type in (TokenType.CONTROL, TokenType.UNKNOWN)}
    controls |= {token for token in _EOS_TOKENS if types.get(token) == TokenType.USER_DEFINED}
    controls |= {special[name] for name in ("bos_token", "eos_token") if name in special}
    return controls


def _added_tokens(fields: Fields, types: dict[str, int], controls: set[str]) -> list[AddedToken]:
    """Return the tokens that are matched whole, before the text is split."""
    # Phi-3's tokens take the white space after them, and only its name says so.
    name = str(fields.get("general.name"))
    is_phi3 = fields["model"] == "llama" and re.search("phi-?3", name, re.IGNORECASE) is not None
    return [
        AddedToken(
            token,
            special=token in controls,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, type in types.items()
        if token in controls or type == TokenType.USER_DEFINED
    ]


def _byte_level(fields: Fields, vocab: dict[str, int]) -> Tokenizer:
    splitters: list[pre_tokenizers.PreTokenizer]
    if (name := fields.get("pre")) in _AS_GPT2:
        splitters = [pre_tokenizers.Digits(individual_digits=True)] if name in _DIGITS_APART else []
    elif name in GGUF_PRE_TOKENIZER_SPLITS:
        splitters = [pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[name]), "isolated")]
    else:  # a guess would serve, and answer worse with no sign of why
        known = ", ".join([*_AS_GPT2, *GGUF_PRE_TOKENIZER_SPLITS])
        raise StartError(f"the GGUF pre-tokenizer (tokenizer.ggml.pre) {name!r} is not supported; these are: {known}")
    merges = [tuple(merge.split(" ", 1)) for merge in fields["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=name in _AS_LLAMA3))
    if name in _WITH_NFC:  # as Qwen's own does, though llama.cpp does not
        tokenizer.normalizer = normalizers.NFC()
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name in _AS_GPT2)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splitters, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(fields: Fields, vocab: dict[str, int], types: dict[str, int], special: dict[str, str]) -> Tokenizer:
    scores = {token: fields["scores"][id] for token, id in vocab.items() if types[token] == TokenType.NORMAL}
    if len(set(scores.values())) == 1:  # converted from a tokenizer.json, which has none
        scores = {token: -vocab[token] for token in scores}
    merges = generate_merges(vocab, scores)
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token=special.get("unk_token"), fuse_unk=True, byte_fallback=True)
    )
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    decoding: list[decoders.Decoder] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if fields.get("add_space_prefix", True):
        normalizing.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer
