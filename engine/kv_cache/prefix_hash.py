"""Names pages for the prefix cache, so that a request finds only those that its scope lets it share.

A page's name is a hash of its tokens, of the name before it, and of a salt where one begins. So a salt parts all the
pages from its own on.
"""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from mainstay.engine.protocol.messages import Submit

# For each index of a page at which one begins.
Salts = dict[int, bytes]
# Of conversations that differ only after their last whole page.
MOST_ENDINGS = 16


def prefix_hash(earlier: bytes, salt: bytes, tokens: list[int]) -> bytes:
    """Return a page's name. The hash is cryptographic, so no prompt can pose as another."""
    return blake2b(earlier + array("I", tokens).tobytes(), digest_size=16, key=salt).digest()


class Scopes:
    """Gives each request its salts, and remembers the latest anonymous conversations for those who continue them."""

    def __init__(self, page_tokens: int, most_conversations: int) -> None:
        self._page_tokens = page_tokens
        self._most_conversations = most_conversations
        # By the name of a conversation's last whole page under its tenant's salt alone, then by the tokens after that.
        self._conversations: OrderedDict[bytes, dict[tuple[int, ...], Salts]] = OrderedDict()

    def salts(self, request: Submit) -> Salts:
        scope = request.scope
        first_own_page, salts = scope.shared_tokens // self._page_tokens, {0: scope.tenant}
        if scope.anonymous and (earlier := self._continued(request)):
            first_own_page, salts = earlier
        return salts | {first_own_page: scope.tenant + scope.own}

    def remember(self, request: Submit, tokens: list[int], salts: Salts) -> None:
        """Note a request that has ended. Its stop token is no part of the answer that its caller will send back."""
        if tokens[-1] in request.stop_ids:
            tokens = tokens[:-1]
        pages = len(tokens) // self._page_tokens
        has_own_pages = pages > request.scope.shared_tokens // self._page_tokens
        if not (request.scope.anonymous and has_own_pages and len(tokens) > request.prompt_length):
            return
        name = self._names(request.scope.tenant, tokens)[-1]
        endings = self._conversations.pop(name, {})
        endings[tuple(tokens[pages * self._page_tokens :])] = salts
        self._conversations[name] = dict(list(endings.items())[-MOST_ENDINGS:])
        if len(self._conversations) > self._most_conversations:
            self._conversations.popitem(last=False)

    def _continued(self, request: Submit) -> tuple[int, Salts] | None:
        """Return the whole pages and the salts of the longest conversation that the request's prompt begins with."""
        prompt = request.tokens[: request.prompt_length]
        for pages, name in reversed(list(enumerate(self._names(request.scope.tenant, prompt), 1))):
            start = pages * self._page_tokens
            for ending, salts in reversed(self._conversations.get(name, {}).items()):
                if tuple(prompt[start : start + len(ending)]) == ending:
                    return pages, salts
        return None

    def _names(self, tenant: bytes, tokens: list[int]) -> list[bytes]:
        names, size = [b""], self._page_tokens
        for start in range(0, len(tokens) - size + 1, size):
            names.append(prefix_hash(names[-1], tenant, tokens[start : start + size]))
        return names[1:]
