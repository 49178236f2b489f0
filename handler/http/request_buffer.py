"""Collects one request's bytes, and says when enough have come that gunicorn can parse them without waiting.

It judges nothing: whatever is malformed counts as complete, and gunicorn's parser refuses it.

gunicorn's incremental parser (`gunicorn.asgi.parser`) does not fit here. This code runs on the thread that accepts
connections and sends the heartbeat, where that parser would check each byte of each header in Python. It also keeps
every header as objects, which for a head of short headers take many times the bytes that the memory limit counts.
"""

import re

MAX_HEAD_BYTES = 64 << 10

_CRLF_BYTES = 2
_HEAD_END = re.compile(rb"\n\r?\n")
_LENGTH = re.compile(rb"\ncontent-length:[ \t]*(\d{1,30})\s", re.IGNORECASE)
_CHUNKED = re.compile(rb"\ntransfer-encoding:[^\n]*chunked", re.IGNORECASE)
_EXPECTS = re.compile(rb" HTTP/1\.1\r\n(?:.*\n)*?expect:[ \t]*100-continue", re.IGNORECASE)
# Fifteen digits keep every position within an index.
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,15})(?:[ \t;][^\n]{0,256})?\r\n")
_CHUNK_SIZE_SO_FAR = re.compile(rb"(?:[0-9a-fA-F]{1,15}(?:[ \t;][^\n]{0,256})?\r?)?")


class RequestBuffer:
    """The bytes of one request, and of any that were pipelined behind it."""

    def __init__(self, payload_limit: int) -> None:
        self.data = bytearray()
        self.complete = False
        self.oversized = False  # the rest of it is not waited for
        self.awaits_continue = False
        self._limit = payload_limit
        self._head_bytes = 0
        self._chunked = False
        self._end = 0  # of the body, or of its latest chunk
        self._body_bytes = 0

    @property
    def head_too_large(self) -> bool:
        return not self._head_bytes and len(self.data) > MAX_HEAD_BYTES

    def add(self, data: bytes) -> None:
        search_from = max(len(self.data) - 2, 0)  # the empty line may have begun in the last bytes
        self.data += data
        if not self._head_bytes:
            if not (head_end := _HEAD_END.search(self.data, search_from, MAX_HEAD_BYTES)):
                return
            self._read_head(bytes(self.data[: head_end.end()]))
        if self._chunked:
            self.complete = self._chunks_ended()
        else:
            self.complete = self.oversized or len(self.data) >= self._end

    def _read_head(self, head: bytes) -> None:
        self._head_bytes = self._end = len(head)
        self._chunked = bool(_CHUNKED.search(head))
        self.awaits_continue = b"100-continue" in head.lower() and bool(_EXPECTS.match(head, head.find(b" HTTP/")))
        if not self._chunked and (length := _LENGTH.search(head)):
            self._end += int(length[1])
            self.oversized = int(length[1]) > self._limit

    def _chunks_ended(self) -> bool:
        """Skip the chunks whose size lines have come, and tell whether there is no more to wait for."""
        data = self.data
        while (line := _CHUNK_SIZE.match(data, self._end)) and (size := int(line[1], 16)):
            self._end = line.end() + size + _CRLF_BYTES
            self._body_bytes += size
        missing = max(self._end - _CRLF_BYTES - len(data), 0)
        arrived = self._body_bytes - missing
        enough = self._limit + MAX_HEAD_BYTES  # gunicorn reads a little ahead
        self.oversized = arrived > enough or len(data) > 2 * enough  # the chunks' own lines and trailers count too
        if line:  # the last chunk, which trailers may follow
            return self.oversized or bool(_HEAD_END.search(data, line.end() - 1))
        return self.oversized or not _CHUNK_SIZE_SO_FAR.fullmatch(data, self._end)
