"""A model without torch whose answers depend on what its cache really holds, and helpers that drive an engine."""

from collections import Counter
from itertools import accumulate, count
from typing import NamedTuple

from msgspec.structs import replace

from mainstay.engine.core.engine import Engine
from mainstay.engine.core.runner import SampledToken, StepOutput
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.core.speculation import Speculator
from mainstay.engine.kv_cache.journal import Journal
from mainstay.engine.kv_cache.kept_pages import KeptCache
from mainstay.engine.kv_cache.manager import KVCacheManager
from mainstay.engine.kv_cache.spec import KVCacheConfig, TableSpec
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


def _digests(context):
    """A number for each of the context's prefixes, which stands for a later layer's keys or for a recurrent state."""
    return list(accumulate(context, lambda digest, token: hash((digest, token)), initial=1))


class Layers(NamedTuple):
    """What a model caches."""

    windows: tuple[int, ...] = (0,)  # of each page table
    state_slots: int = 0

    @classmethod
    def drawn(cls, rng):
        window = rng.choice([1, 3, 8, 13])
        windows = rng.choice([(0,), (0, window), (0, 0, window, 20), (window,), (window, 20)])
        has_state = windows == (0,) or rng.random() < 0.3
        return cls(windows, rng.choice([3, 4, 7, 12, 40]) if has_state else 0)


PLAIN = Layers()


def expected(request):
    tokens = request.tokens[: request.prompt_length]
    while len(tokens) < request.max_length:
        tokens.append(_next_token(tokens, request.sampling.seed))
        if tokens[-1] in request.stop_ids:
            break
    return tokens[request.prompt_length :]


class FakeMemory:
    """What outlives an engine: the journal's bytes, and what each slot of the KV cache and each state slot holds."""

    def __init__(self, pages=32, page_tokens=4, layers=PLAIN):
        self.journal = Journal.blank(pages * len(layers.windows), page_tokens, layers.state_slots).buffer
        self.slots = {}  # by page and offset
        self.states = {}


class FakeRunner:
    """A first table without a window holds tokens. Any other slot holds a digest of all that its token saw."""

    vocab_size = TOKEN_IDS

    def __init__(self, page_tokens, memory, layers):
        self.page_tokens = page_tokens
        self.slots = memory.slots
        self.states = memory.states
        self.layers = layers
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
        self.states.update(self.state_writes(rows))
        return [(self._read(row), self._checksums(row), self._snapshot_checksums(row)) for row in rows]

    def writes(self, rows):
        for row in rows:
            tokens = self._tokens(row)
            for table, values in enumerate(self._values(tokens)):
                for position in range(row.start, len(tokens)):
                    yield self.slot(row.sequence, position, table), values[position]

    def state_writes(self, rows):
        for row in rows if self.layers.state_slots else ():
            digests = _digests(self._tokens(row))
            for write in row.sequence.state.planned:
                yield write.slot, digests[write.tokens]

    def _tokens(self, row):
        sequence, _, end = row
        tokens = sequence.tokens if end <= len(sequence.tokens) else [*sequence.tokens, self.chosen[sequence]]
        return [*tokens[:end], *sequence.draft_tokens]

    def _values(self, tokens):
        """What each table should hold."""
        return [
            _digests([table, *tokens])[2:] if table or window else tokens
            for table, window in enumerate(self.layers.windows)
        ]

    def _read(self, row):
        """The context that the model sees. A wrong digest spoils it, and all that the row has written."""
        sequence, start, _ = row
        context = self._tokens(row)
        wrong = []
        for table, (window, values) in enumerate(zip(self.layers.windows, self._values(context), strict=True)):
            first = max(start - window + 1, 0) if window else 0
            held = [self.slots[self.slot(sequence, position, table)] for position in range(first, len(values))]
            if table or window:
                wrong += [found for found, value in zip(held, values[first:], strict=True) if found != value]
            else:
                context = held
        if self.layers.state_slots:
            found = 1 if sequence.state.slot is None else self.states[sequence.state.slot]
            wrong += [found] if found != _digests(self._tokens(row))[start] else []
        if self.layers != PLAIN and (wrong or NAN in context):
            spoilt = NAN if NAN in wrong + context else TOKEN_IDS
            self.slots.update((slot, spoilt) for slot, _ in self.writes([row]))
            self.states.update((slot, spoilt) for slot, _ in self.state_writes([row]))
            return [spoilt, *context[1:]]
        return context

    def _checksums(self, row):
        positions = range(row.start, row.end + len(row.sequence.draft_tokens))
        tables = range(len(self.layers.windows))
        return [checksum(self.slots[self.slot(row.sequence, at, table)]) for at in positions for table in tables]

    def _snapshot_checksums(self, row):
        planned = row.sequence.state.planned if row.sequence.state else []
        return self.read_state_checksums([write.slot for write in planned if write.is_snapshot])

    def read_checksums(self, slots, table=0):
        return [checksum(self.slots.get(divmod(slot, self.page_tokens))) for slot in slots]

    def read_state_checksums(self, slots):
        return [checksum(self.states.get(slot)) for slot in slots]

    def sample(self, rows, forwarded):
        self.before_sample(rows)
        outcomes = []
        for row, (context, checksums, snapshot_checksums) in zip(rows, forwarded, strict=True):
            outcomes.append(self._outcome(row, context))
            unscored = row.sequence.unscored
            scored = range(max(row.start, unscored.start), min(row.end, unscored.stop))
            outcomes[-1].prompt_logprobs = [-float(row.sequence.tokens[position + 1]) for position in scored]
            outcomes[-1].checksums = checksums
            outcomes[-1].snapshot_checksums = snapshot_checksums
        self.chosen = {
            row.sequence: outcome.tokens[0].id if outcome.tokens else 0
            for row, outcome in zip(rows, outcomes, strict=True)
            if row.samples
        }
        return lambda: outcomes

    def copy_pages(self, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            for offset in range(self.page_tokens):
                self.slots[target, offset] = self.slots.get((source, offset))

    def clear(self, pages):
        for slot in [slot for slot in self.slots if slot[0] in pages]:
            del self.slots[slot]

    def slot(self, sequence, position, table=0):
        return sequence.tables[table].pages[position // self.page_tokens], position % self.page_tokens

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
    layers=PLAIN,
    adapter_slots=None,
    grown_step_tokens=0,
):
    memory = memory or FakeMemory(pages, page_tokens, layers)
    runner = FakeRunner(page_tokens, memory, layers)
    config = KVCacheConfig([], pages, page_tokens, tuple(map(TableSpec, layers.windows)), layers.state_slots)
    journal = Journal(memory.journal, config.pool_pages, page_tokens, layers.state_slots)
    kept = KeptCache(journal, runner.read_checksums, runner.read_state_checksums)
    kv_cache = KVCacheManager(config, prefix_caching, kept=kept)
    scheduler = Scheduler(kv_cache, step_tokens, max_batch_size, grown_step_tokens=grown_step_tokens)
    return Engine(
        scheduler,
        runner,
        heartbeat or Heartbeat(Heartbeat.blank(max_batch_size)),
        restart_state or RestartState(),
        clock,
        overlap=overlap,
        speculator=Speculator(scheduler, speculate, 12) if speculate else None,
        adapter_slots=adapter_slots,
    )


def submit(prompt, new_tokens, sampling=None, **options):
    ticket = next(_tickets)
    length = len(prompt) + new_tokens
    return Submit(ticket, ticket, ticket, list(prompt), len(prompt), length, sampling=sampling or Sampling(), **options)


def samples_of(request, samples):
    """The request as that many samples of its prompt, itself the first. Each has a seed of its own."""
    request.group = request.group or request.key
    request.samples = samples
    others = []
    for sample in range(1, samples):
        ticket = next(_tickets)
        sampling = replace(request.sampling, seed=request.sampling.seed + sample)
        others.append(replace(request, ticket=ticket, key=ticket, sampling=sampling))
    return [request, *others]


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
    while engine.preparations.waiting:
        events += drain(engine)
    return [[event for event in events if getattr(event, "ticket", None) == request.ticket] for request in requests]


def ids(events):
    return [event.id for event in events if isinstance(event, Token)]


def audit(engine):
    """Pages and state slots are conserved, and every reference count is that of the real holders."""
    scheduler = engine.scheduler
    kept = engine.kv_cache.kept
    tables = [table for sequence in scheduler.running for table in sequence.tables]
    pages = [page for table in tables for page in table.pages[table.first :]]
    slots = [slot for sequence in scheduler.running if sequence.state for slot in sequence.state.slots()]
    for leftovers, references in ((kept.pages, pages), (kept.snapshots, slots)):
        pool = leftovers.pool
        held = Counter([*references, *leftovers.reserved])
        assert [held[page] for page in range(pool.pages)] == pool.ref_counts
        assert sorted([*held, *pool._empty, *pool._evictable]) == list(range(pool.pages))
    assert not any(sequence.tables or sequence.state for sequence in scheduler.waiting)
    assert not any(sequence.state.planned for sequence in scheduler.running if sequence.state)


def is_all_free(engine):
    kept = engine.kv_cache.kept
    return all(leftovers.pool.free == leftovers.pool.pages for leftovers in (kept.pages, kept.snapshots))
