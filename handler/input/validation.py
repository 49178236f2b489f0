"""Validates and tokenizes a request of any dialect. Errors name the field, the rule and the value, in TGI's words."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from hashlib import blake2b

import msgspec

from mainstay.engine.protocol.messages import Capacity
from mainstay.engine.protocol.prompt_image import PromptImage
from mainstay.handler.errors import Invalid, TooLong
from mainstay.handler.input import limits
from mainstay.handler.input.images import expansion
from mainstay.handler.input.images.pixel_file import PixelFile
from mainstay.handler.input.request import GenerateRequest, ValidChoice
from mainstay.handler.input.request_grammar import Grammar, request_grammar
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.protocol.config import HandlerConfig

OPENAI_TOP_TOKENS = 20


def validate(
    requests: list[GenerateRequest],
    tokenizer: Tokenizer,
    capacity: Capacity,
    settings: HandlerConfig,
    should_abort: Callable[[], bool],
) -> list[ValidChoice]:
    """Return a valid request for each sample of each prompt. The `requests` differ only in their prompts."""
    params = requests[0]
    _check_parameters(params, capacity, settings)
    limits.at_most(limits.MAX_STOP_IDS, params.stop_ids, "stop_token_ids", "ids")
    check_ids(list(params.bias), "logit_bias", tokenizer)
    check_ids(list(params.stop_ids), "stop_token_ids", tokenizer)
    choices = _count_choices(requests, settings)
    token_limit = _tokens_per_choice(params, choices)
    valid: list[ValidChoice] = []
    for request in requests:
        valid += _samples(request, token_limit, tokenizer, capacity, should_abort)
    _check_totals(params, valid)
    # The costliest check, so the last.
    grammar = request_grammar(params, tokenizer, settings.disable_grammar_support, should_abort)
    return _held_to(grammar, valid, tokenizer) if grammar else valid


def require(holds: bool, field: str, rule: str, value: object) -> None:
    if not holds:
        raise Invalid(f"`{field}` {rule}. Given: {value}", field)


def check_ids(ids: list[int], field: str, tokenizer: Tokenizer) -> None:
    limit = tokenizer.vocab_size
    for index, token in enumerate(ids):
        if not 0 <= token < limit:
            raise Invalid(f"`{field}` token ids must be >= 0 and < {limit}. Given: {token} at index {index}", field)


def _check_parameters(request: GenerateRequest, capacity: Capacity, settings: HandlerConfig) -> None:
    sampling = request.sampling
    temperature = sampling.temperature
    require(temperature >= 0, "temperature", "must be strictly positive, or 0 for greedy", temperature)
    penalty = sampling.repetition_penalty
    require(penalty > 0, "repetition_penalty", "must be strictly positive", penalty)
    for field, penalty in (
        ("frequency_penalty", sampling.frequency_penalty or sampling.share_penalty),
        ("presence_penalty", sampling.presence_penalty),
    ):
        require(-2 <= penalty <= 2, field, "must be >= -2.0 and <= 2.0", penalty)
    for field, mass in (("top_p", sampling.top_p), ("typical_p", sampling.typical_p)):
        require(0 < mass <= 1, field, "must be > 0.0 and <= 1.0", mass)
    require(0 <= sampling.min_p <= 1, "min_p", "must be >= 0.0 and <= 1.0", sampling.min_p)
    if request.max_new_tokens is not None:
        require(request.max_new_tokens > 0, request.limit_field, "must be strictly positive", request.max_new_tokens)
    max_stops = settings.max_stop_sequences
    require(len(request.stop) <= max_stops, "stop", f"supports up to {max_stops} stop sequences", len(request.stop))
    require(all(request.stop), "stop", "sequences cannot be empty", '""')
    max_top = max(settings.max_top_n_tokens, OPENAI_TOP_TOKENS if sampling.raw_logprobs else 0)
    rule = f"must be >= 0 and <= {max_top}"
    require(0 <= sampling.top_tokens <= max_top, request.top_field, rule, sampling.top_tokens)
    if request.seed is not None:
        require(-(2**63) <= request.seed < 2**64, "seed", "must fit in 64 bits", request.seed)
    if request.truncate is not None:
        rule = f"must be strictly positive and less than {capacity.max_input_tokens}"
        require(0 < request.truncate <= capacity.max_input_tokens, request.truncate_field, rule, request.truncate)


def _count_choices(requests: list[GenerateRequest], settings: HandlerConfig) -> int:
    samples = requests[0].samples
    slots = settings.max_concurrent_requests
    require(0 < samples <= slots, "n", f"must make from 1 to {slots} answers (MAX_CONCURRENT_REQUESTS)", samples)
    choices = len(requests) * samples
    limit = max(slots, settings.max_client_batch_size)  # they take turns in the slots
    rule = f"must make up to {limit} answers over all prompts (MAX_CLIENT_BATCH_SIZE)"
    require(choices <= limit, "n", rule, f"{samples} for each of {len(requests)} prompts")
    return choices


def _tokens_per_choice(request: GenerateRequest, choices: int) -> int:
    """Return how many tokens each choice may have, and refuse a request that names more. A reply is held in memory."""
    top_tokens = request.sampling.top_tokens
    limit = limits.MAX_REPLY_TOKENS // (choices * (top_tokens + 1))
    rule = (
        f"must be <= {limit} for {choices} answers with {top_tokens} top tokens,"
        f" since a reply holds up to {limits.MAX_REPLY_TOKENS} tokens, counting the top tokens"
    )
    asked = 1 if request.limit_is_ceiling else request.max_new_tokens or 1
    require(asked <= limit, request.limit_field, rule, request.max_new_tokens)
    return limit


def _samples(
    request: GenerateRequest,
    token_limit: int,
    tokenizer: Tokenizer,
    capacity: Capacity,
    should_abort: Callable[[], bool],
) -> Iterator[ValidChoice]:
    """Tokenize one prompt, and yield a valid request for each of its samples."""
    family = tokenizer.model_info.image_family
    expanded = expansion.expand(request, tokenizer)
    _check_image_tokens(expanded, capacity)
    expansion.check_truncation(expanded, tokenizer, should_abort)
    prompt_ids = _prompt_ids(expanded.request, tokenizer, should_abort)
    runs = expansion.find_runs(expanded, prompt_ids, family)
    max_new_tokens = min(_max_new_tokens(request, len(prompt_ids), capacity), token_limit)
    rule = f"must be >= 0 and <= the {max_new_tokens} tokens that may be generated"
    require(0 <= request.min_new_tokens <= max_new_tokens, "min_tokens", rule, request.min_new_tokens)
    stop_ids = _eos_ids(request, tokenizer) | request.stop_ids
    pixels = PixelFile(request.images, expanded.layouts, runs, family) if family and runs else None
    request = replace(request, images=()) if pixels else request
    fingerprint = _fingerprint(request, prompt_ids, max_new_tokens, pixels.images if pixels else ())
    top_k = min(request.sampling.top_k, tokenizer.vocab_size)
    shared_tokens = _shared_tokens(request, prompt_ids, tokenizer, should_abort)
    for sample in range(request.samples):
        seed = secrets.randbits(63) if request.seed is None else (request.seed + sample) % 2**64
        sampling = msgspec.structs.replace(request.sampling, seed=seed, top_k=top_k)
        yield ValidChoice(request, prompt_ids, max_new_tokens, sampling, stop_ids, fingerprint, shared_tokens, pixels)


def _check_image_tokens(expanded: expansion.Expanded, capacity: Capacity) -> None:
    """Refuse images that alone are too long, before their text is tokenized."""
    limit = capacity.max_input_tokens
    if expanded.image_tokens > limit:
        message = f"`inputs` must have less than {limit} tokens. Given: {expanded.image_tokens} in its images alone"
        raise TooLong(message, limit, expanded.image_tokens, new_tokens=None)


def _prompt_ids(request: GenerateRequest, tokenizer: Tokenizer, should_abort: Callable[[], bool]) -> list[int]:
    prompt = request.prompt
    if not isinstance(prompt, str):
        ids = prompt
    elif prompt:
        ids = tokenizer.encode(prompt, request.add_special_tokens, request.truncate, should_abort, request.controls)
    else:
        ids = []
    if not ids:
        raise Invalid(f"`{request.prompt_field}` cannot be empty", request.prompt_field)
    check_ids(ids, request.prompt_field, tokenizer)
    return ids[-request.truncate :] if request.truncate else ids


def _max_new_tokens(request: GenerateRequest, prompt_tokens: int, capacity: Capacity) -> int:
    room = capacity.max_total_tokens - prompt_tokens
    if request.max_new_tokens is not None and request.max_new_tokens > room and not request.limit_is_ceiling:
        message = (
            f"`inputs` tokens + `max_new_tokens` must be <= {capacity.max_total_tokens}."
            f" Given: {prompt_tokens} `inputs` tokens and {request.max_new_tokens} `max_new_tokens`"
        )
        raise TooLong(message, capacity.max_total_tokens, prompt_tokens, request.max_new_tokens)
    if prompt_tokens > capacity.max_input_tokens:
        message = f"`inputs` must have less than {capacity.max_input_tokens} tokens. Given: {prompt_tokens}"
        raise TooLong(message, capacity.max_input_tokens, prompt_tokens, new_tokens=None)
    return min(request.max_new_tokens or request.default_new_tokens or room, room)


def _eos_ids(request: GenerateRequest, tokenizer: Tokenizer) -> frozenset[int]:
    return frozenset() if request.ignore_eos else tokenizer.model_info.eos_ids


def _fingerprint(
    request: GenerateRequest, prompt_ids: list[int], max_new_tokens: int, images: tuple[PromptImage, ...]
) -> int:
    """Return a hash that is the same for every repeat of a request. So a seed that we draw is left out."""
    identity = [
        prompt_ids,
        max_new_tokens,
        request.sampling,
        request.seed,
        request.score_prompt,
        request.ignore_eos,
        request.bias,
        request.adapter and request.adapter.digest,
        [image.digest for image in images],
    ]
    return _hash(identity)


def _hash(value: object) -> int:
    return int.from_bytes(blake2b(msgspec.json.encode(value), digest_size=8).digest())


def _shared_tokens(
    request: GenerateRequest, prompt_ids: list[int], tokenizer: Tokenizer, should_abort: Callable[[], bool]
) -> int:
    """Count the leading ids that spell only `request.shared_text`. A token that reaches past it does not count."""
    may_be_truncated = len(prompt_ids) == request.truncate
    if not request.shared_text or may_be_truncated:
        return 0
    controls = request.controls and request.controls.before(len(request.shared_text))
    shared_ids = tokenizer.encode(
        request.shared_text, request.add_special_tokens, should_abort=should_abort, controls=controls
    )
    count = 0
    for shared_id, prompt_id in zip(shared_ids, prompt_ids, strict=False):
        if shared_id != prompt_id:
            break
        count += 1
    return count


def _check_totals(params: GenerateRequest, valid: list[ValidChoice]) -> None:
    """Check the limits that count over all choices."""
    biases = len(valid) * len(params.bias)
    rule = f"takes up to {limits.MAX_BIASES} ids, counted once for each answer"
    require(biases <= limits.MAX_BIASES, "logit_bias", rule, biases)
    if params.score_prompt or params.echo:
        logprobs = sum(len(request.prompt_ids) for request in valid) * (params.sampling.top_tokens + 1)
        limit = limits.MAX_PROMPT_LOGPROBS
        rule = f"can have up to {limit} tokens in a reply, counting each answer's and the top tokens"
        require(logprobs <= limit, params.prompt_field, rule, logprobs)


def _held_to(grammar: Grammar, valid: list[ValidChoice], tokenizer: Tokenizer) -> list[ValidChoice]:
    params = valid[0].params
    can_be_cut_short = params.constraint and (params.stop or params.stop_ids)
    grammar_hash = _hash(grammar.text)
    return [
        replace(
            choice,
            params=replace(choice.params, grammar=grammar.text),
            stop_ids=tokenizer.grammar_end_ids | params.stop_ids,  # at its end a grammar allows nothing else
            fingerprint=choice.fingerprint ^ grammar_hash,
            accepts=grammar.accepts if can_be_cut_short else None,
            schemas=grammar.schemas,
        )
        for choice in valid
    ]
