"""Continuous batching: decides which sequences run in a step, and how many tokens each computes.

There is no prefill phase and no decode phase. A sequence has tokens that are known and tokens that are computed, and
each step spends one token budget on closing the gaps. Chunked prefill, prefix hits and resuming all follow from that.

Batch slots, pages and the budget go by priority: each HTTP request's first sequence before any request's second, and
then the oldest first. Only short work overtakes (see `token_budget`), and it is preempted when those ahead of it can
use its pages.

The later samples of a prompt wait until one has computed it (see `kv_cache.forks`), and other prompts pass them.

A sequence goes only as far as its next image that has no features (see `image_queue`), and holds up nobody meanwhile.

A step may be scheduled while the one before it is in flight. Its pages may even be handed on then: a device runs steps
in the order of their launch, so a page's next holder comes after the last step that uses it.
"""

from bisect import bisect_left, insort
from heapq import merge
from operator import attrgetter

from mainstay.engine.core import quarantine, token_budget
from mainstay.engine.core.sequence import Priority, ScheduledChunk, Sequence
from mainstay.engine.kv_cache.manager import CachedPrefix, KVCacheManager
from mainstay.engine.protocol.prompt_image import two_way_image_around

_PRIORITY = attrgetter("priority")
_FIRST_SIBLING = Priority(siblings_ahead=1, submitted_at=float("-inf"))


class Scheduler:
    """Two queues, each sorted by priority. It holds no tensor and reads no clock."""

    def __init__(
        self,
        kv_cache: KVCacheManager,
        step_tokens: int,
        max_batch_size: int,
        two_way_tokens: int = 0,
        grown_step_tokens: int = 0,
    ) -> None:
        """A step exceeds `step_tokens` in two cases.

        One is an image that cannot be divided, of up to `two_way_tokens`. The other is a prompt that has a step to
        itself, and may take `grown_step_tokens`. A window's table has pages only for steps of the usual size.
        """
        kv_cache.step_tokens = max(step_tokens, two_way_tokens)
        self.kv_cache = kv_cache
        self.step_tokens = step_tokens
        self.max_batch_size = max_batch_size
        self.max_running = min(max_batch_size, kv_cache.most_running)
        self.newest_cohort_first = False
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self._siblings: dict[int, list[Sequence]] = {}  # by `Submit.group`
        self._trial_is_next = False
        self._usual_step_tokens = step_tokens
        self._grown_step_tokens = step_tokens if kv_cache.has_windows else max(grown_step_tokens, step_tokens)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. After a heal this may wait for the device, which verifies its kept pages."""
        self.kv_cache.register(sequence)
        if sequence.request.group:
            siblings = self._siblings.setdefault(sequence.request.group, [])
            sequence.priority = sequence.priority._replace(siblings_ahead=len(siblings))
            siblings.append(sequence)
        insort(self.waiting, sequence, key=_PRIORITY)

    def remove(self, sequence: Sequence) -> None:
        sequence.in_flight = None
        self._dequeue(sequence)
        siblings = self._siblings.get(sequence.request.group, [])
        if sequence in siblings:
            siblings.remove(sequence)
            self._promote_siblings(sequence.request.group)

    def schedule(self) -> list[ScheduledChunk]:
        """Return the next step. One that has had to preempt for pages admits nobody."""
        for sequence in self.kv_cache.stale(self.running):
            self.preempt(sequence)
        has_preempted = self._grow_running()
        if not has_preempted:
            self._admit()
        batch = self._choose_batch()
        gaps = [sequence.reach - sequence.computed for sequence in batch]
        first_sibling = bisect_left(batch, _FIRST_SIBLING, key=_PRIORITY)
        sizes = token_budget.share(gaps, first_sibling, self.step_tokens)
        if self._may_grow(batch, gaps, sizes):
            sizes[0] = min(gaps[0], self._grown_step_tokens, batch[0].room - batch[0].computed)
        if any(sequence.request.images for sequence in batch):
            sizes = _with_whole_images(batch, sizes)
        return [
            ScheduledChunk(sequence, sequence.computed, sequence.computed + size)
            for sequence, size in zip(batch, sizes, strict=True)
            if size
        ]

    def on_launched(self, chunks: list[ScheduledChunk]) -> None:
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.is_running:  # the step before may have ended or preempted it since this one was scheduled
                sequence.computed = chunk.end
                sequence.in_flight = chunk
        self.kv_cache.on_launched(chunks)

    def on_finished(self, chunk: ScheduledChunk) -> bool:
        """Return whether the chunk's output is still wanted. A sequence preempted in flight keeps its token."""
        is_wanted = chunk.sequence.in_flight is chunk
        if is_wanted:
            chunk.sequence.in_flight = None
        return is_wanted

    def preempt(self, sequence: Sequence) -> None:
        """Free a sequence's pages and put it back in the queue. It will be recomputed."""
        self._dequeue(sequence)
        insort(self.waiting, sequence, key=_PRIORITY)

    def _choose_batch(self) -> list[Sequence]:
        """Return a trial of suspects, or the others that are running. The two take turns."""
        trial = quarantine.next_trial(self.running, self.newest_cohort_first)
        if not trial:
            self._trial_is_next = False
            return self.running
        others = list(filter(quarantine.runs_between_trials, self.running))
        if others and not self._trial_is_next:  # they go first, since a trial may end the engine
            self._trial_is_next = True
            return others
        self._trial_is_next = False
        return trial

    def _may_grow(self, batch: list[Sequence], gaps: list[int], sizes: list[int]) -> bool:
        """Return whether the first prompt fills the step, and no stream or short request is waiting on it.

        A step never grows over a second prompt, since the first one's first token would come later.
        """
        if not batch or sizes[0] < self.step_tokens:
            return False
        has_shrunk = self.step_tokens < self._usual_step_tokens  # for lack of memory
        has_suspect = any(sequence.suspect_key for sequence in self.running)
        return min(gaps) > 1 and not (has_shrunk or has_suspect)

    def _grow_running(self) -> bool:
        """Give each running sequence pages for its new tokens, and return whether any was preempted for that."""
        running_before = len(self.running)
        for sequence in self.kv_cache.full(self.running):
            tokens = self._tokens_after_next_step(sequence)
            while sequence.is_running and not self.kv_cache.can_grow(sequence, tokens):
                self.preempt(self.running[-1])
            if sequence.is_running:
                self.kv_cache.grow(sequence, tokens)
        return len(self.running) < running_before

    def _tokens_after_next_step(self, sequence: Sequence) -> int:
        tokens = min(sequence.length, sequence.computed + self.step_tokens)
        image = two_way_image_around(sequence.request.images, tokens)
        return image.end if image and image.start <= sequence.computed else tokens

    def _admit(self) -> None:
        """Start waiting sequences in order. A resumed one may be ahead of some that run, and then preempts them."""
        # These four describe the running sequences that are ahead of the first waiting one.
        counted = 0
        pending_tokens = 0
        prefilling: list[Sequence] = []
        before_fork: set[bytes] = set()  # by `Submit.prompt_id`
        passed = 0  # the first waiting ones, whose prefix is held up by another's image, or by another sample
        passed_samples = 0  # those are about to start, so their places in the batch are kept
        while passed < len(self.waiting):
            sequence = self.waiting[passed]
            ahead = bisect_left(self.running, sequence.priority, key=_PRIORITY)
            if sequence.in_flight or ahead + passed_samples >= self.max_running:
                return
            for other in self.running[counted:ahead]:
                pending_tokens += other.reach - other.computed
                if self.kv_cache.has_pages_to_cache(other):
                    prefilling.append(other)
                if other.prefix.fork_point and other.is_before_fork:
                    before_fork.add(other.request.prompt_id)
            counted = ahead
            if before_fork and sequence.request.prompt_id in before_fork and not sequence.had_nan:
                passed += 1
                passed_samples += 1
                continue
            prefix = self.kv_cache.find_prefix(sequence)
            if sequence.request.images and self._waits_for_anothers_image(sequence, prefix, prefilling):
                passed += 1
                continue
            if (
                pending_tokens >= self.step_tokens
                or self.kv_cache.is_prefix_on_its_way(sequence, prefix, prefilling)
                or not self.kv_cache.can_allocate(sequence, prefix, preempting=self.running[ahead:])
            ):
                self._admit_overtakers()
                return
            while not self._can_start(sequence, prefix):
                self.preempt(self.running[-1])
            self._start(sequence, prefix)

    def _waits_for_anothers_image(self, sequence: Sequence, prefix: CachedPrefix, prefilling: list[Sequence]) -> bool:
        held_up = [other for other in prefilling if other.reach < other.length]
        return self.kv_cache.is_prefix_on_its_way(sequence, prefix, held_up)

    def _admit_overtakers(self) -> None:
        """Start short sequences while the head of the queue waits for the token budget or for pages."""
        everyone = merge(self.running, self.waiting, key=_PRIORITY)
        queue = [sequence for sequence in everyone if not sequence.priority.siblings_ahead]
        gaps = list(map(self._gap, queue))
        pending_tokens = 0
        for index in token_budget.overtakers(gaps):
            if pending_tokens >= self.step_tokens // 2:
                return
            sequence = queue[index]
            if not sequence.is_running:
                prefix = self.kv_cache.find_prefix(sequence)  # again: one that has just started may have evicted it
                if not self._may_overtake(sequence, prefix):
                    continue
                if not self._make_room_to_overtake(sequence, prefix):
                    return
                self._start(sequence, prefix)
            pending_tokens += min(gaps[index], sequence.reach - sequence.computed)

    def _gap(self, sequence: Sequence) -> int:
        """Return how many tokens a sequence has yet to compute."""
        if sequence.is_running:
            return sequence.length - sequence.computed
        return sequence.length - self.kv_cache.cached_tokens(sequence)

    def _may_overtake(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        if sequence.in_flight:
            return False
        prefilling = list(filter(self.kv_cache.has_pages_to_cache, self.running))
        return not self.kv_cache.is_prefix_on_its_way(sequence, prefix, prefilling)

    def _make_room_to_overtake(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        """Preempt only the later sequences of a request with several, and then borrow. Return whether it now fits."""
        while not self._can_start(sequence, prefix):
            if self.running and self.running[-1].priority.siblings_ahead:
                self.preempt(self.running[-1])
            elif not self._borrow_pages(self.kv_cache.new_pages_needed(sequence, prefix)):
                return False
        return True

    def _borrow_pages(self, pages: int) -> bool:
        """Free the last pages of a prompt that is far from computing them. `_grow_running` gives them back in time."""
        if len(self.running) >= self.max_running:
            return False
        for lender in self.running:
            spare_pages = self.kv_cache.pages_beyond(lender, self._tokens_after_next_step(lender))
            if spare_pages >= token_budget.OVERTAKING_FACTOR * pages:
                self.kv_cache.shrink(lender, pages)
                return True
        return False

    def _can_start(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        return len(self.running) < self.max_running and self.kv_cache.can_allocate(sequence, prefix)

    def _start(self, sequence: Sequence, prefix: CachedPrefix) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_PRIORITY)
        self.kv_cache.allocate(sequence, prefix)
        sequence.computed = prefix.tokens

    def _dequeue(self, sequence: Sequence) -> None:
        for queue in (self.running, self.waiting):
            index = bisect_left(queue, sequence.priority, key=_PRIORITY)
            if index < len(queue) and queue[index] is sequence:
                del queue[index]
        self.kv_cache.free(sequence)
        sequence.computed = 0

    def _promote_siblings(self, group: int) -> None:
        """Move a request's other sequences up when one has ended, so that none of them waits for ever."""
        siblings = self._siblings[group]
        if not siblings:
            del self._siblings[group]
            return
        for index, sequence in enumerate(siblings):
            sequence.priority = sequence.priority._replace(siblings_ahead=index)
        self.running.sort(key=_PRIORITY)
        self.waiting.sort(key=_PRIORITY)


def _with_whole_images(batch: list[Sequence], sizes: list[int]) -> list[int]:
    """Return the chunks' sizes, changed so that none ends inside an image whose tokens attend to each other both ways.

    A chunk stops before such an image. If it begins with the image, the first in the step takes all of it instead.
    """
    whole_sizes = []
    may_grow = True
    for sequence, size in zip(batch, sizes, strict=True):
        end = sequence.computed + size
        if image := two_way_image_around(sequence.request.images, end):
            grows = may_grow and image.start == sequence.computed
            may_grow = may_grow and not grows
            end = image.end if grows else image.start
        whole_sizes.append(end - sequence.computed)
    return whole_sizes
