"""The rules that every dialect shares. Messages name the field, the rule and the numbers, in TGI's words."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from hashlib import blake2b
from itertools import takewhile

import msgspec

from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.errors import Invalid, TooLong
from mainstay.handler.input import limits
from mainstay.handler.input.request import GenerateRequest, ValidRequest
from mainstay.handler.input.tokenizer import Vocabulary
from mainstay.handler.protocol.config import HandlerConfig

OPENAI_TOP_TOKENS = 20


def require(holds: bool, field: str, rule: str, given: object) -> None:
    if not holds:
        raise Invalid(f"`{field}` {rule}. Given: {given}", field)


def validate(
    asks: list[GenerateRequest],
    vocabulary: Vocabulary,
    capacity: Capacity,
    settings: HandlerConfig,
    has_left: Callable[[], bool],
) -> list[ValidRequest]:
    """A job for each sample of each prompt. The asks differ only in their prompts."""
    first, most = asks[0], settings.max_concurrent_requests
    _check_parameters(first, capacity, settings)
    limits.at_most(limits.MAX_STOP_IDS, first.stop_ids, "stop_token_ids", "ids")
    check_ids(list(first.bias), "logit_bias", vocabulary)
    check_ids(list(first.stop_ids), "stop_token_ids", vocabulary)
    given = f"{first.samples} for each of {len(asks)} prompts" if len(asks) > 1 else first.samples
    rule = f"must make from 1 to {most} answers (MAX_CONCURRENT_REQUESTS)"
    require(0 < len(asks) * first.samples <= most, "n", rule, given)
    most_tokens = _reply_room(first, len(asks) * first.samples)
    jobs = [job for ask in asks for job in _jobs(ask, most_tokens, vocabulary, capacity, has_left)]
    _check_totals(first, jobs)
    return _with_grammar(jobs, vocabulary, settings, has_left) if first.grammar else jobs  # the costliest, so the last


def _reply_room(ask: GenerateRequest, answers: int) -> int:
    """Return how many tokens each answer may have, and refuse a request that names more. A reply is held in memory."""
    room = limits.MAX_REPLY_TOKENS // (answers * (ask.sampling.top_tokens + 1))
    rule = (
        f"must be <= {room} for {answers} answers with {ask.sampling.top_tokens} top tokens,"
        f" since a reply holds up to {limits.MAX_REPLY_TOKENS} tokens, counting the top tokens"
    )
    require((ask.max_new_tokens or 1) <= room, ask.limit_field, rule, ask.max_new_tokens)
    return room


def _check_totals(ask: GenerateRequest, jobs: list[ValidRequest]) -> None:
    biases, most = len(jobs) * len(ask.bias), limits.MAX_BIASES
    require(biases <= most, "logit_bias", f"takes up to {most} ids, counted once for each answer", biases)
    if ask.score_prompt or ask.echo:
        scores = sum(len(job.prompt_ids) for job in jobs) * (ask.sampling.top_tokens + 1)
        rule = (
            f"can have up to {limits.MAX_PROMPT_LOGPROBS} tokens in a reply, counting each answer's and the top tokens"
        )
        require(scores <= limits.MAX_PROMPT_LOGPROBS, ask.prompt_field, rule, scores)


def _jobs(
    ask: GenerateRequest, most_tokens: int, vocabulary: Vocabulary, capacity: Capacity, has_left: Callable[[], bool]
) -> Iterator[ValidRequest]:
    ids = _prompt_ids(ask, vocabulary, has_left)
    new_tokens = min(_new_tokens(ask, len(ids), capacity), most_tokens)
    rule = f"must be >= 0 and <= the {new_tokens} tokens that may be generated"
    require(0 <= ask.min_new_tokens <= new_tokens, "min_tokens", rule, ask.min_new_tokens)
    # A grammar that has come to its end allows nothing else.
    ends = vocabulary.grammar_end_ids if ask.grammar else frozenset() if ask.ignore_eos else vocabulary.card.eos_ids
    # A retry draws a new seed, and is still the same request.
    identity = [ids, new_tokens, ask.sampling, ask.seed, ask.score_prompt, ask.ignore_eos, ask.grammar, ask.bias]
    fingerprint = int.from_bytes(blake2b(msgspec.json.encode(identity), digest_size=8).digest())
    top_k = min(ask.sampling.top_k, vocabulary.card.token_ids)
    shared_tokens = _shared_tokens(ask, ids, vocabulary, has_left)
    for sample in range(ask.samples):
        seed = secrets.randbits(63) if ask.seed is None else (ask.seed + sample) % 2**64
        sampling = msgspec.structs.replace(ask.sampling, seed=seed, top_k=top_k)
        yield ValidRequest(ask, ids, new_tokens, sampling, ends | ask.stop_ids, fingerprint, shared_tokens)


def _shared_tokens(ask: GenerateRequest, ids: list[int], vocabulary: Vocabulary, has_left: Callable[[], bool]) -> int:
    """Count the leading ids that spell only `ask.shared_text`. A token that reaches past it does not count."""
    may_be_truncated = len(ids) == ask.truncate
    if not ask.shared_text or may_be_truncated:
        return 0
    controls = ask.controls and ask.controls.before(len(ask.shared_text))
    shared = vocabulary.encode(ask.shared_text, ask.add_special_tokens, None, has_left, controls)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(shared, ids, strict=False)))


def _with_grammar(
    jobs: list[ValidRequest], vocabulary: Vocabulary, settings: HandlerConfig, has_left: Callable[[], bool]
) -> list[ValidRequest]:
    ask = jobs[0].ask
    if settings.disable_grammar_support:
        raise Invalid("grammar is not supported, since DISABLE_GRAMMAR_SUPPORT is set", ask.grammar_field)
    accepts = vocabulary.compile(ask.grammar, ask.grammar_field, has_left)
    can_be_cut_short = ask.constraint and (ask.stop or ask.stop_ids)
    return [replace(job, accepts=accepts) for job in jobs] if can_be_cut_short else jobs


def check_ids(ids: list[int], field: str, vocabulary: Vocabulary) -> None:
    limit = vocabulary.card.token_ids
    for index, token in enumerate(ids):
        if not 0 <= token < limit:
            raise Invalid(f"`{field}` token ids must be >= 0 and < {limit}. Given: {token} at index {index}", field)


def _check_parameters(ask: GenerateRequest, capacity: Capacity, settings: HandlerConfig) -> None:
    given = ask.sampling
    require(given.temperature >= 0, "temperature", "must be strictly positive, or 0 for greedy", given.temperature)
    require(given.repetition_penalty > 0, "repetition_penalty", "must be strictly positive", given.repetition_penalty)
    for field, penalty in (
        ("frequency_penalty", given.frequency_penalty or given.share_penalty),
        ("presence_penalty", given.presence_penalty),
    ):
        require(-2 <= penalty <= 2, field, "must be >= -2.0 and <= 2.0", penalty)
    for field, mass in (("top_p", given.top_p), ("typical_p", given.typical_p)):
        require(0 < mass <= 1, field, "must be > 0.0 and <= 1.0", mass)
    require(0 <= given.min_p <= 1, "min_p", "must be >= 0.0 and <= 1.0", given.min_p)
    if ask.max_new_tokens is not None:
        require(ask.max_new_tokens > 0, ask.limit_field, "must be strictly positive", ask.max_new_tokens)
    most = settings.max_stop_sequences
    require(len(ask.stop) <= most, "stop", f"supports up to {most} stop sequences", len(ask.stop))
    require(all(ask.stop), "stop", "sequences cannot be empty", '""')
    most = max(settings.max_top_n_tokens, OPENAI_TOP_TOKENS if given.raw_logprobs else 0)
    require(0 <= given.top_tokens <= most, ask.top_field, f"must be >= 0 and <= {most}", given.top_tokens)
    if ask.seed is not None:
        require(-(2**63) <= ask.seed < 2**64, "seed", "must fit in 64 bits", ask.seed)
    if ask.truncate is not None:
        most = capacity.max_input_tokens
        rule = f"must be strictly positive and less than {most}"
        require(0 < ask.truncate <= most, ask.truncate_field, rule, ask.truncate)


def _prompt_ids(ask: GenerateRequest, vocabulary: Vocabulary, has_left: Callable[[], bool]) -> list[int]:
    if not isinstance(ask.prompt, str):
        ids = ask.prompt
    elif ask.prompt:
        ids = vocabulary.encode(ask.prompt, ask.add_special_tokens, ask.truncate, has_left, ask.controls)
    else:
        ids = []
    if not ids:
        raise Invalid(f"`{ask.prompt_field}` cannot be empty", ask.prompt_field)
    check_ids(ids, ask.prompt_field, vocabulary)
    return ids[-ask.truncate :] if ask.truncate else ids


def _new_tokens(ask: GenerateRequest, prompt_tokens: int, capacity: Capacity) -> int:
    total, room = capacity.max_total_tokens, capacity.max_total_tokens - prompt_tokens
    if ask.max_new_tokens is not None and ask.max_new_tokens > room:
        message = (
            f"`inputs` tokens + `max_new_tokens` must be <= {total}."
            f" Given: {prompt_tokens} `inputs` tokens and {ask.max_new_tokens} `max_new_tokens`"
        )
        raise TooLong(message, total, prompt_tokens, ask.max_new_tokens)
    if prompt_tokens > capacity.max_input_tokens:
        message = f"`inputs` must have less than {capacity.max_input_tokens} tokens. Given: {prompt_tokens}"
        raise TooLong(message, capacity.max_input_tokens, prompt_tokens, None)
    return ask.max_new_tokens or min(ask.default_new_tokens or room, room)
