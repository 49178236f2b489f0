"""A model without torch whose answers depend on what the pages really hold, and helpers that drive an engine."""

from collections import Counter
from itertools import count

from mainstay.engine.core.engine import Engine
from mainstay.engine.core.runner import SampledToken, StepOutput
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.core.speculation import Speculator
from mainstay.engine.kv_cache.journal import Journal
from mainstay.engine.kv_cache.kept_pages import KeptCache
from mainstay.engine.kv_cache.manager import KVCacheManager
from mainstay.engine.kv_cache.spec import KVCacheConfig
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Sampling, Submit, Token

TOKEN_IDS = 50
NAN = "nan"
ECHOING = 2  # under this seed the model mostly repeats itself
_tickets = count(1)


def _next_token(context, seed):
    drawn = hash((tuple(context), seed))
    if seed == ECHOING and len(context) > 3 and drawn % 7:
        return context[-4]
    return drawn % TOKEN_IDS


def checksum(held):
    return {NAN: -2, None: -3}.get(held, held)


def expected(request):
    tokens = request.tokens[: request.prompt_length]
    while len(tokens) < request.max_length:
        tokens.append(_next_token(tokens, request.sampling.seed))
        if tokens[-1] in request.stop_ids:
            break
    return tokens[request.prompt_length :]


class FakeMemory:
    """What outlives an engine: the journal's bytes, and the token in each slot of the KV cache."""

    def __init__(self, pages=32, page_tokens=4):
        self.journal = Journal.blank(pages, page_tokens).buffer
        self.slots = {}  # by page and offset


class FakeRunner:
    vocab_size = TOKEN_IDS

    def __init__(self, page_tokens, slots):
        self.page_tokens = page_tokens
        self.slots = slots
        self.steps = []
        self.chosen = {}
        self.before_step = lambda rows: None
        self.before_sample = lambda rows: None

    def work(self, rows):
        return sum(row.size for row in rows)

    def forward(self, rows):
        self.steps.append(rows)
        self.before_step(rows)
        self.slots.update(self.writes(rows))
        return [
            [self.slots[self.slot(sequence, position)] for position in range(end + len(sequence.draft_tokens))]
            for sequence, _, end in rows
        ]

    def writes(self, rows):
        for sequence, start, end in rows:
            tokens = sequence.tokens if end <= len(sequence.tokens) else [*sequence.tokens, self.chosen[sequence]]
            for position, token in enumerate([*tokens[start:end], *sequence.draft_tokens], start):
                yield self.slot(sequence, position), token

    def read_checksums(self, slots):
        return [checksum(self.slots.get(divmod(slot, self.page_tokens))) for slot in slots]

    def sample(self, rows, contexts):
        self.before_sample(rows)
        outcomes = [self._outcome(row, context) for row, context in zip(rows, contexts, strict=True)]
        for row, context, outcome in zip(rows, contexts, outcomes, strict=True):
            outcome.checksums = list(map(checksum, context[row.start :]))
        self.chosen = {
            row.sequence: outcome.tokens[0].id if outcome.tokens else 0
            for row, outcome in zip(rows, outcomes, strict=True)
            if row.samples
        }
        return lambda: outcomes

    def clear(self, pages):
        for slot in [slot for slot in self.slots if slot[0] in pages]:
            del self.slots[slot]

    def slot(self, sequence, position):
        return sequence.pages[position // self.page_tokens], position % self.page_tokens

    def _outcome(self, row, context):
        if not row.samples:
            return StepOutput()
        if NAN in context:
            return StepOutput(finite=False)
        outcome = StepOutput()
        for length in range(row.end, len(context) + 1):
            outcome.tokens.append(SampledToken(_next_token(context[:length], row.sequence.request.sampling.seed)))
            if context[length : length + 1] != [outcome.tokens[-1].id]:
                break
        return outcome


def fake_engine(
    pages=32,
    page_tokens=4,
    step_tokens=16,
    max_batch_size=16,
    restart_state=None,
    heartbeat=None,
    clock=lambda: 0.0,
    overlap=False,
    speculate=0,
    memory=None,
    prefix_caching=True,
):
    memory = memory or FakeMemory(pages, page_tokens)
    runner = FakeRunner(page_tokens, memory.slots)
    kept = KeptCache(Journal(memory.journal, pages, page_tokens), runner.read_checksums)
    kv_cache = KVCacheManager(KVCacheConfig([], pages, page_tokens), prefix_caching, kept=kept)
    scheduler = Scheduler(kv_cache, step_tokens, max_batch_size)
    return Engine(
        scheduler,
        runner,
        heartbeat or Heartbeat(Heartbeat.blank(max_batch_size)),
        restart_state or RestartState(),
        clock,
        overlap=overlap,
        speculator=Speculator(scheduler, speculate, 12) if speculate else None,
    )


def submit(prompt, new_tokens, sampling=None, **options):
    ticket = next(_tickets)
    length = len(prompt) + new_tokens
    return Submit(ticket, ticket, ticket, list(prompt), len(prompt), length, sampling=sampling or Sampling(), **options)


def drain(engine, client=0):
    events = []
    for _ in range(100_000):
        events += engine.step().get(client, [])
        audit(engine)
        if not (engine.scheduler.running or engine.scheduler.waiting):
            return events
    raise AssertionError("the engine never finished")


def run(engine, *requests):
    """Each request's events."""
    engine.receive(0, list(requests))
    events = drain(engine)
    return [[event for event in events if getattr(event, "ticket", None) == request.ticket] for request in requests]


def ids(events):
    return [event.id for event in events if isinstance(event, Token)]


def audit(engine):
    """Pages are conserved, and every reference count is that of the page's real holders."""
    scheduler = engine.scheduler
    pool = engine.kv_cache.pool
    held = Counter(page for sequence in scheduler.running for page in sequence.pages)
    held.update(engine.kv_cache.kept.reserved)
    assert [held[page] for page in range(pool.pages)] == pool.ref_counts
    assert sorted([*held, *pool._empty, *pool._evictable]) == list(range(pool.pages))
    assert not any(sequence.pages for sequence in scheduler.waiting)
