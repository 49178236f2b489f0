"""The engine loop: commands in, one step at a time (schedule, forward, sample, collect), events out.

It is handed its model runner and its clock, and touches neither a tensor nor a socket. With overlap, a step is
scheduled and launched while the step before is still in flight, so the device never waits for the host.
"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import structlog

from mainstay.engine.core.adapter_slots import AdapterSlots
from mainstay.engine.core.image_queue import ImageQueue, Job
from mainstay.engine.core.preparation import Grammars, Preparations
from mainstay.engine.core.quarantine import Quarantine
from mainstay.engine.core.resumption import Resumption
from mainstay.engine.core.runner import Runner, SampledToken, StepOutput
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.core.sequence import GrammarMatcher, Priority, ScheduledChunk, Sequence
from mainstay.engine.core.speculation import Speculator, accept_drafts
from mainstay.engine.core.starvation import StarvationDetector
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import BatchMember, Heartbeat, Phase
from mainstay.engine.protocol.messages import (
    ActiveRequests,
    Cancel,
    Command,
    Event,
    Failure,
    Prefilled,
    PromptScores,
    Started,
    Submit,
    Token,
)

log = structlog.get_logger(target="engine")

ACTIVE_REQUESTS_SECONDS = 1.0
STEPS_BEFORE_REGROWTH = 200  # of a token budget that was halved for lack of memory
# A slice of an image's encoding takes as long as the last step did, within these bounds.
SHORTEST_SLICE_SECONDS = 0.02
LONGEST_SLICE_SECONDS = 0.25

NAN_MESSAGE = "the model's logits for this request were not finite, twice; --dtype bfloat16 or float32 has more range"
POISON_MESSAGE = "this request hung or crashed the engine each time it ran, so it and its repeats are refused for now"


class StepReport(NamedTuple):
    """One step, for the metrics."""

    batch_size: int
    prefill: bool
    seconds: float
    succeeded: bool


@dataclass(slots=True)
class _Client:
    """The connection of one HTTP worker, or of a health probe."""

    sequences: dict[int, Sequence] = field(default_factory=dict)  # by ticket
    last_ticket: int = 0


class _Step(NamedTuple):
    chunks: list[ScheduledChunk]
    members: list[BatchMember]
    work: int
    launched_at: float


class _InFlight(NamedTuple):
    step: _Step
    wait_for_outputs: Callable[[], list[StepOutput]]


class Engine:
    """Joins the scheduler to the model runner, and reports its progress on the heartbeat that the watchdog reads."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        heartbeat: Heartbeat,
        restart_state: RestartState,
        clock: Callable[[], float],
        overlap: bool = False,
        speculator: Speculator | None = None,
        compile_grammar: Callable[[Submit], Future[GrammarMatcher]] | None = None,
        adapter_slots: AdapterSlots | None = None,
        images: ImageQueue | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.kv_cache = scheduler.kv_cache
        self.runner = runner
        self.heartbeat = heartbeat
        self.on_step: Callable[[StepReport], None] = lambda report: None
        self.busy = False
        self.grammars = Grammars(compile_grammar)
        self.preparations = Preparations(filter(None, (self.grammars, adapter_slots)))
        self.images = images
        runner.on_progress = heartbeat.beat
        self.kv_cache.forks.copy_pages = runner.copy_pages
        scheduler.newest_cohort_first = restart_state.newest_cohort_first

        self._clock = clock
        self._overlap = overlap
        self._adapter_slots = adapter_slots
        self._speculator = speculator
        self._quarantine = Quarantine(restart_state, on_cleared=heartbeat.add_cleared)
        self._resumption = Resumption(heartbeat, clock, on_all_arrived=self.kv_cache.kept.release_reserved)
        self._starvation = StarvationDetector(self.kv_cache)
        self._clients: dict[int, _Client] = {}
        self._outbox: defaultdict[int, list[Event]] = defaultdict(list)
        self._arrivals = count()
        self._in_flight: _InFlight | None = None
        self._last_step_ended_at = clock()
        self._last_step_seconds = 0.0
        self._active_requests_due_at = clock() + ACTIVE_REQUESTS_SECONDS
        self._full_step_tokens = scheduler.step_tokens
        self._steps_since_resize = 0

    # Commands.

    def connect(self, client: int) -> None:
        self._clients[client] = _Client()
        # The handshake, on which the HTTP worker resubmits its open requests.
        self._outbox[client].append(ActiveRequests(received=0, held=[], starved=[]))

    def disconnect(self, client: int) -> None:
        for sequence in self._clients.pop(client).sequences.values():
            self._unschedule(sequence)
        self._outbox.pop(client, None)

    def receive(self, client: int, commands: list[Command]) -> None:
        for command in commands:
            if not isinstance(command, Cancel):
                self.submit(client, command)
            elif sequence := self._clients[client].sequences.get(command.ticket):
                self._drop(sequence)

    def submit(self, client: int, request: Submit) -> None:
        self._clients[client].last_ticket = request.ticket
        self.heartbeat.add("arrivals")
        self.heartbeat.beat()  # many long prompts may come in one message
        if refusal := self._refusal(request):
            self._outbox[client].append(Failure(request.ticket, refusal))
            return
        priority = Priority(submitted_at=request.since, arrival=next(self._arrivals))
        sequence = Sequence(request, list(request.tokens), client, priority)
        sequence.prompt_logprobs += request.prompt_logprobs
        sequence.prompt_top += map(tuple, request.prompt_top)
        if sequence.unscored:
            self._take_prompt_logprobs(sequence)
        self._quarantine.admit(sequence)
        self._resumption.admit(sequence)
        self._clients[client].sequences[request.ticket] = sequence
        if self.images:
            self.images.add(sequence)
        if not self.preparations.begin(sequence):
            self.scheduler.add(sequence)

    def _refusal(self, request: Submit) -> str | None:
        """Return why a request cannot run. The handler checks all but the first, but what slips by must fail alone."""
        cache = self.kv_cache.config
        if self._quarantine.refuses(request, self._clock()):
            return POISON_MESSAGE
        if not 0 < request.prompt_length <= len(request.tokens) < request.max_length:
            return "the request leaves nothing to generate from, or nothing to generate"
        if self.kv_cache.most_pages(request.max_length) > cache.pool_pages:
            return f"{request.max_length} tokens cannot fit a KV pool of {cache.pages * cache.page_tokens}"
        if request.sampling.frequency_penalty and request.sampling.share_penalty:
            return "a request can have only one kind of frequency penalty"
        if request.grammar and not self.grammars.compile:
            return "this engine cannot follow a grammar"
        if request.adapter and not self._adapter_slots:
            return "this engine serves no adapters"
        if request.images and not self.images:
            return "this engine has no vision tower"
        if not _has_room_for_its_images(request):
            return "the images' tokens must lie within the prompt, in order"
        ids = [*request.tokens, *request.bias]
        if not 0 <= min(ids) <= max(ids) < self.runner.vocab_size:
            return f"token ids must be >= 0 and < {self.runner.vocab_size}"
        return None

    # A step.

    def step(self) -> dict[int, list[Event]]:
        """Launch at most one forward pass, and return the events to send to each client."""
        self.heartbeat.set(phase=Phase.PLAN)
        self._add_prepared()
        self._resumption.update(self.preparations.waiting)
        if self.images:
            self._encode(self.images)
        chunks = [] if self._is_trying_beside_steps() else self._schedule()
        self.busy = bool(chunks or self._in_flight)
        if not (self.busy or self._work_beside_steps()):
            self._starvation.record_idle()
        if chunks:
            self._publish_load()
            self._launch(chunks)
        else:
            self._collect_outputs()
        if self._clock() >= self._active_requests_due_at:
            self._queue_active_requests()
        self._publish_load()
        if self.images:
            self.images.update()
            self.busy = self.busy or self.images.job is not None
        if self._in_flight is None:
            self.heartbeat.set_batch(self._beside_steps(), work=0, phase=Phase.IDLE)
        return self.take_events()

    def take_events(self) -> dict[int, list[Event]]:
        events = self._outbox
        self._outbox = defaultdict(list)
        return events

    def _add_prepared(self) -> None:
        for sequence, failed in self.preparations.take_finished():
            if failed:
                self._queue_event(sequence, failed.failure(sequence.request.ticket))
                self._drop(sequence)
            else:
                self.scheduler.add(sequence)

    def _encode(self, images: ImageQueue) -> None:
        """Run a slice of an image's encoding. Nothing else is in flight, so a failure now is its request's alone."""
        self._starvation.record_wait_for_images(images.waiting)
        if images.job is None:
            return
        self._collect_outputs()
        work = min(images.job.image.tokens, self._full_step_tokens)
        self.heartbeat.set_batch([_image_member(images.job)], work, Phase.IMAGE)
        seconds = min(max(self._last_step_seconds, SHORTEST_SLICE_SECONDS), LONGEST_SLICE_SECONDS)
        for sequence, message in images.advance(seconds):
            self._queue_event(sequence, Failure(sequence.request.ticket, message))
            self._drop(sequence)
        self.heartbeat.set_batch(self._beside_steps(), work=0, phase=Phase.PLAN)

    def _processing_job(self) -> Job | None:
        """Return the job of the image processor, if that is running beside the loop."""
        job = self.images.job if self.images else None
        return job if job and job.encoding.is_processing else None

    def _work_beside_steps(self) -> list[ScheduledChunk]:
        """Return whose image or adapter another thread is working on. Either may be what breaks the engine."""
        chunks = []
        if job := self._processing_job():
            chunks.append(ScheduledChunk(job.sequence, job.image.start, job.image.end))
        if self._adapter_slots and (sequence := self._adapter_slots.loading_for):
            chunks.append(ScheduledChunk(sequence, 0, 0))
        return chunks

    def _is_trying_beside_steps(self) -> bool:
        """Return whether that work is for a sequence under trial, so that no step may run."""
        return any(chunk.sequence.cohort for chunk in self._work_beside_steps())

    def _beside_steps(self) -> list[BatchMember]:
        return list(map(_batch_member, self._work_beside_steps()))

    def _schedule(self) -> list[ScheduledChunk]:
        if self._speculator is None:
            return self.scheduler.schedule()
        if self._in_flight and self._speculator.has_proposals():
            self._collect_outputs()  # drafts follow from the tokens of the step in flight
        chunks = self.scheduler.schedule()
        self._speculator.propose(chunks)
        return chunks

    def _launch(self, chunks: list[ScheduledChunk]) -> None:
        is_trial = bool(chunks[0].sequence.cohort)
        if is_trial:  # nothing else may be in flight, so that a failure now can be nobody else's
            self._collect_outputs()
            if not all(chunk.sequence.is_running for chunk in chunks):
                return
        chunks = self.kv_cache.assign_states(chunks)
        if not chunks:  # the step in flight has the free slots, or they are reserved for requests yet to resume
            self.busy = self._in_flight is not None
            self._collect_outputs()
            return
        step = _Step(chunks, list(map(_batch_member, chunks)), self.runner.work(chunks), self._clock())
        self._starvation.record(chunks)
        for sequence, start, _ in chunks:
            if not sequence.started:
                sequence.started = True
                self._resumption.on_started(sequence, cached_tokens=start)
                started = Started(sequence.request.ticket, step.launched_at, start, sequence.prefix.salts)
                self._queue_event(sequence, started)
        self._publish_batch(step)
        try:
            for_sampling = self.runner.forward(chunks)
            if self._in_flight:  # sampling waits for the step before, so that penalties see every token
                self._collect_outputs()
                self._publish_batch(step)
            self.heartbeat.set(phase=Phase.SAMPLE)
            self._in_flight = _InFlight(step, self.runner.sample(chunks, for_sampling))
        except MemoryError:
            self.kv_cache.on_abandoned(chunks)
            self._report(step, succeeded=False)
            tokens = sum(chunk.size + len(chunk.sequence.draft_tokens) for chunk in chunks)
            tokens = min(tokens, self.scheduler.step_tokens)  # a step that grew, or held a whole image, exceeded it
            if tokens == 1:
                raise
            self._resize_step(tokens // 2)
            log.warning("Out of memory: shrinking the step", step_tokens=self.scheduler.step_tokens)
            return
        self.scheduler.on_launched(chunks)
        if is_trial or not self._overlap or any(chunk.sequence.draft_tokens for chunk in chunks):
            self._collect_outputs()

    def _collect_outputs(self) -> None:
        """Wait for the step in flight, if there is one, and give each sequence its output."""
        if self._in_flight is None:
            return
        step, wait_for_outputs = self._in_flight
        self._in_flight = None
        self.heartbeat.set(phase=Phase.DEVICE)
        outputs = wait_for_outputs()
        seconds = self._last_step_seconds = self._report(step, succeeded=True)
        self.heartbeat.set(phase=Phase.COMMIT, last_work=step.work, last_microseconds=int(seconds * 1e6))

        not_finite = []
        for chunk, output in zip(step.chunks, outputs, strict=True):
            if not self.scheduler.on_finished(chunk):
                continue
            if output.finite:
                self._commit(chunk, output)
            else:
                not_finite.append(chunk.sequence)
        if not_finite:  # last, since it preempts whoever shares their pages
            self._recover_from_nan(not_finite)

        self.heartbeat.add("steps")
        self._steps_since_resize += 1
        if self._steps_since_resize >= STEPS_BEFORE_REGROWTH:
            self._resize_step(min(self.scheduler.step_tokens * 2, self._full_step_tokens))

    def _commit(self, chunk: ScheduledChunk, output: StepOutput) -> None:
        sequence = chunk.sequence
        written = sequence.tokens[chunk.start : chunk.end]
        if sequence.draft_tokens:
            written += accept_drafts(sequence, len(output.tokens))
        self.kv_cache.on_written(sequence, chunk.start, written, output.checksums, output.snapshot_checksums)
        if output.error:
            self._queue_event(sequence, Failure(sequence.request.ticket, output.error, of_constraint=True))
            self._drop(sequence)
            return
        if output.prompt_logprobs:
            self._add_prompt_logprobs(sequence, output)
        if not output.tokens:
            prefilled = Prefilled(sequence.request.ticket, chunk.end, output.prompt_logprobs, list(output.prompt_top))
            self._queue_event(sequence, prefilled)
        for token in output.tokens:
            is_last = self._append_token(sequence, token)
            if is_last:
                self.kv_cache.remember_conversation(sequence)
                self._drop(sequence)
                return

    def _add_prompt_logprobs(self, sequence: Sequence, output: StepOutput) -> None:
        sequence.prompt_logprobs += output.prompt_logprobs
        sequence.prompt_top += output.prompt_top
        if sequence.unscored:
            return
        self._queue_prompt_scores(sequence)
        for other in self._samples_of(sequence):
            if other.unscored and not (other.is_running or other.in_flight):
                self._copy_prompt_logprobs(sequence, other)

    def _take_prompt_logprobs(self, sequence: Sequence) -> None:
        """Give a new sequence the logprobs of its prompt, if another sample has them."""
        for other in self._samples_of(sequence):
            if other.request.score_prompt and not other.unscored:
                self._copy_prompt_logprobs(other, sequence)
                return

    def _samples_of(self, sequence: Sequence) -> list[Sequence]:
        """Return the samples of its prompt that the engine has. They all come from one HTTP worker."""
        if sequence.request.samples == 1:
            return []
        prompt_id = sequence.request.prompt_id
        others = self._clients[sequence.client].sequences.values()
        return [other for other in others if other.request.prompt_id == prompt_id]

    def _copy_prompt_logprobs(self, source: Sequence, target: Sequence) -> None:
        target.prompt_logprobs = source.prompt_logprobs
        target.prompt_top = source.prompt_top
        self._queue_prompt_scores(target)

    def _queue_prompt_scores(self, sequence: Sequence) -> None:
        scores = PromptScores(sequence.request.ticket, sequence.prompt_logprobs, list(sequence.prompt_top))
        self._queue_event(sequence, scores)

    def _append_token(self, sequence: Sequence, token: SampledToken) -> bool:
        """Add a token to a sequence, send it, and return whether it is the last."""
        request = sequence.request
        position = len(sequence.tokens)
        sequence.tokens.append(token.id)
        self._quarantine.clear_if_past(sequence)
        self._resumption.on_token(sequence)
        is_last = token.id in request.stop_ids or position + 1 == request.max_length
        self._queue_event(sequence, Token(request.ticket, position, token.id, token.logprob, token.top, is_last))
        if request.key:  # a health probe has none, and does not count as service
            self.heartbeat.add("finished" if is_last else "tokens")
        return is_last

    def _recover_from_nan(self, sequences: list[Sequence]) -> None:
        """Discard these sequences' pages, and recompute all who used them. A sequence's second NaN fails it."""
        self.heartbeat.set(nan_step=self.heartbeat.read().steps + 1)
        pages = self.kv_cache.invalidate(sequences)
        held_pages = self.kv_cache.held_pages
        for sharer in [sequence for sequence in self.scheduler.running if not pages.isdisjoint(held_pages(sequence))]:
            self.scheduler.preempt(sharer)
        self.runner.clear(sorted(pages))  # back ends ignore unwritten slots, but one that slipped would spread NaN
        for sequence in sequences:
            log.warning("Logits are not finite", key=f"{sequence.request.key:016x}", retrying=not sequence.had_nan)
            if sequence.had_nan:
                self._queue_event(sequence, Failure(sequence.request.ticket, NAN_MESSAGE))
                self._drop(sequence)
            sequence.had_nan = True

    def _resize_step(self, tokens: int) -> None:
        self.scheduler.step_tokens = tokens
        self._steps_since_resize = 0

    def _drop(self, sequence: Sequence) -> None:
        del self._clients[sequence.client].sequences[sequence.request.ticket]
        self._unschedule(sequence)

    def _unschedule(self, sequence: Sequence) -> None:
        self.preparations.end(sequence)
        if self.images:
            self.images.remove(sequence)
        self._resumption.forget(sequence)
        self.scheduler.remove(sequence)

    # What the clients, the watchdog and the metrics are told.

    def _queue_event(self, sequence: Sequence, event: Event) -> None:
        self._outbox[sequence.client].append(event)

    def _queue_active_requests(self) -> None:
        """Tell each client which of its requests the engine has, so that it resubmits a lost or starved one."""
        self._active_requests_due_at = self._clock() + ACTIVE_REQUESTS_SECONDS
        sequences = (sequence for client in self._clients.values() for sequence in client.sequences.values())
        starved = self._starvation.find(sequence for sequence in sequences if sequence not in self.preparations.waiting)
        for sequence in starved:
            self._drop(sequence)
        for number, client in self._clients.items():
            starved_tickets = [sequence.request.ticket for sequence in starved if sequence.client == number]
            self._outbox[number].append(ActiveRequests(client.last_ticket, list(client.sequences), starved_tickets))

    def _publish_batch(self, step: _Step) -> None:
        """Put a step's requests on the heartbeat, with those of the step in flight: either may cause the next fault."""
        others = self._beside_steps()
        work = step.work
        if self._in_flight:
            others += self._in_flight.step.members
            work += self._in_flight.step.work
        members = list({member.key: member for member in others + step.members}.values()) if others else step.members
        self.heartbeat.set_batch(members, work)

    def _publish_load(self) -> None:
        self.heartbeat.set(running=len(self.scheduler.running), pages_used=self.kv_cache.pages_used)

    def _report(self, step: _Step, succeeded: bool) -> float:
        """Report a step to the metrics, and return its seconds. They start when the step before it has ended."""
        began_at = max(step.launched_at, self._last_step_ended_at)
        self._last_step_ended_at = self._clock()
        seconds = self._last_step_ended_at - began_at
        has_prefill = any(chunk.size > 1 for chunk in step.chunks)
        self.on_step(StepReport(len(step.chunks), has_prefill, seconds, succeeded))
        return seconds


def _batch_member(chunk: ScheduledChunk) -> BatchMember:
    sequence = chunk.sequence
    request = sequence.request
    drafts = len(sequence.draft_tokens)
    return BatchMember(
        request.key, request.fingerprint, sequence.length + drafts, chunk.end + drafts, sequence.suspect_key
    )


def _image_member(job: Job) -> BatchMember:
    return _batch_member(ScheduledChunk(job.sequence, job.image.start, job.image.end))


def _has_room_for_its_images(request: Submit) -> bool:
    bounds = [0, *(bound for image in request.images for run in image.runs for bound in run), request.prompt_length]
    return bounds == sorted(bounds) and all(image.tokens for image in request.images)
