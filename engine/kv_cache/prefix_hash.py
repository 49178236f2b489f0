"""Hashes pages for the prefix cache, so that a request finds only those that its scope lets it share.

A page's hash covers its tokens, the hash of the page before it, and each salt and image that begins there. So those
separate all the pages from their own on. docs/cache.md says who shares what.
"""

from array import array
from collections import OrderedDict
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.kv_cache.record_ring import RecordRing
from mainstay.engine.protocol.messages import Submit

Salts = dict[int, bytes]  # by the index of the page at which each begins

# Of conversations that differ only after their last full page.
MAX_ENDINGS = 16

# The chain of a sequence's page hashes starts from one of these, since the two kinds of keys differ.
# The digest of its adapter follows.
_USUAL_ROOT = b""
_LONG_ROPE_ROOT = b"long rope"


def prefix_hash(parent: bytes, salt: bytes, tokens: list[int]) -> bytes:
    """Return a page's hash. It is cryptographic, so no prompt can pose as another."""
    return blake2b(parent + array("I", tokens).tobytes(), digest_size=16, key=salt).digest()


def in_table(name: bytes, table: int) -> bytes:
    """Return a page's name in one of several page tables, which hold different layers for the same tokens."""
    return bytes([name[0] ^ table]) + name[1:] if table else name


class PageHasher:
    """Names a sequence's pages. All that decides a page's contents or its sharing goes in."""

    def __init__(self, page_tokens: int) -> None:
        self._page_tokens = page_tokens

    def page_hash(self, sequence: Sequence, page_index: int) -> bytes:
        """Return the prefix hash of one of its full pages."""
        hashes = sequence.prefix.hashes
        while (index := len(hashes)) <= page_index:
            tokens = sequence.tokens[index * self._page_tokens : (index + 1) * self._page_tokens]
            hashes.append(self._extend(sequence, index, tokens))
        return hashes[page_index]

    def origin(self, sequence: Sequence, page_index: int) -> bytes:
        """Return a hash of all that comes before one of its pages, and of the images that begin in it."""
        return self._extend(sequence, page_index, tokens=[])

    def tail_name(self, sequence: Sequence, page_index: int) -> bytes:
        """Return the name of a page that it is still filling. No other request has that name for any page."""
        return prefix_hash(self.origin(sequence, page_index), private_salt(sequence.request), tokens=[])

    def fork_name(self, sequence: Sequence) -> bytes:
        """Return the name of a page that ends at its fork point. Only the samples of its prompt have that name."""
        end = sequence.prefix.fork_point
        page_index = end // self._page_tokens
        tokens = sequence.tokens[page_index * self._page_tokens : end]
        return prefix_hash(self.origin(sequence, page_index), sequence.request.prompt_id, tokens)

    def _extend(self, sequence: Sequence, page_index: int, tokens: list[int]) -> bytes:
        root = _LONG_ROPE_ROOT if sequence.use_long_rope else _USUAL_ROOT
        parent = self.page_hash(sequence, page_index - 1) if page_index else root + _adapter_digest(sequence.request)
        parent = _with_images(parent, sequence.request, page_index * self._page_tokens, self._page_tokens)
        return prefix_hash(parent, sequence.prefix.salts.get(page_index, b""), tokens)


def _with_images(parent: bytes, request: Submit, start: int, tokens: int) -> bytes:
    """Return `parent`, hashed with the images that begin among these tokens. Any two may have the same ids."""
    for image in request.images:
        if start <= image.start < start + tokens:
            parent = blake2b(parent + image.digest + image.start.to_bytes(8), digest_size=16, person=b"image").digest()
    return parent


def _ending(request: Submit, tokens: list[int], start: int, end: int) -> tuple[int, ...]:
    """Return these tokens, with a number from each image's digest in the place of its first."""
    marks = {image.start: -int.from_bytes(image.digest[:7]) for image in request.images}
    return tuple(marks.get(position, token) for position, token in enumerate(tokens[start:end], start))


def _adapter_digest(request: Submit) -> bytes:
    return request.adapter.digest if request.adapter else b""


def private_salt(request: Submit) -> bytes:
    """Return a salt that only this request has, on this engine and on the next."""
    return request.key.to_bytes(8)


class _Conversation(NamedTuple):
    last_hash: bytes  # of its last full page, under its adapter and its tenant's salt alone
    ending: tuple[int, ...]  # the tokens after that page
    salts: Salts


class Scopes:
    """Gives each request its salts, and remembers the latest anonymous conversations for those who continue them."""

    def __init__(self, page_tokens: int, max_conversations: int, ring: RecordRing) -> None:
        """Begin with the conversations that earlier engines have written to `ring`."""
        self._ring = ring
        self._page_tokens = page_tokens
        self._max_conversations = max_conversations
        # By a conversation's last hash, and then by its ending.
        self._conversations: OrderedDict[bytes, dict[tuple[int, ...], Salts]] = OrderedDict()
        for record in ring.recover():
            self._add(msgspec.json.decode(record, type=_Conversation))

    def salts(self, request: Submit) -> Salts:
        scope = request.scope
        first_private_page = scope.shared_tokens // self._page_tokens
        salts = {0: scope.tenant}
        if scope.anonymous and (earlier_turn := self._continued(request)):
            first_private_page, salts = earlier_turn
        return salts | {first_private_page: scope.tenant + scope.own}

    def remember(self, request: Submit, tokens: list[int], salts: Salts) -> None:
        """Note a request that has ended. Its stop token is no part of the answer that its caller will send back."""
        if tokens[-1] in request.stop_ids:
            tokens = tokens[:-1]
        pages = len(tokens) // self._page_tokens
        has_private_pages = pages > request.scope.shared_tokens // self._page_tokens
        has_answer = len(tokens) > request.prompt_length
        if not (request.scope.anonymous and has_private_pages and has_answer):
            return
        last_hash = self._hashes(request, tokens)[-1]
        conversation = _Conversation(last_hash, _ending(request, tokens, pages * self._page_tokens, len(tokens)), salts)
        self._ring.append(msgspec.json.encode(conversation))
        self._add(conversation)

    def _add(self, conversation: _Conversation) -> None:
        last_hash, ending, salts = conversation
        endings = self._conversations.pop(last_hash, {})
        endings[ending] = salts
        self._conversations[last_hash] = dict(list(endings.items())[-MAX_ENDINGS:])
        if len(self._conversations) > self._max_conversations:
            self._conversations.popitem(last=False)

    def _continued(self, request: Submit) -> tuple[int, Salts] | None:
        """Return the full pages and the salts of the longest conversation that the request's prompt begins with."""
        prompt = request.tokens[: request.prompt_length]
        hashes = self._hashes(request, prompt)
        for pages in range(len(hashes), 0, -1):
            start = pages * self._page_tokens
            for ending, salts in reversed(self._conversations.get(hashes[pages - 1], {}).items()):
                if _ending(request, prompt, start, start + len(ending)) == ending:
                    return pages, salts
        return None

    def _hashes(self, request: Submit, tokens: list[int]) -> list[bytes]:
        size = self._page_tokens
        hashes = [_adapter_digest(request)]
        for start in range(0, len(tokens) - size + 1, size):
            parent = _with_images(hashes[-1], request, start, size)
            hashes.append(prefix_hash(parent, request.scope.tenant, tokens[start : start + size]))
        return hashes[1:]
