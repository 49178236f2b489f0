"""A ring buffer of records that can be read back whenever its writer has died, and whatever it wrote last."""

import zlib

_CHECKSUM_DIGITS = 8
_NUMBER_DIGITS = 12


def _checksum(body: bytes) -> bytes:
    return b"%0*x" % (_CHECKSUM_DIGITS, zlib.crc32(body))


class RecordRing:
    """Each record is a line with a checksum and a serial number. New lines overwrite the oldest."""

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer
        self._position = 0
        self._number = 0

    def recover(self) -> list[bytes]:
        """Return the whole records, oldest first. `append` then goes on after the newest."""
        found = []
        end = 0
        for line in bytes(self._buffer).split(b"\n"):
            end += len(line)
            checksum = line[:_CHECKSUM_DIGITS]
            body = line[_CHECKSUM_DIGITS:]
            if len(body) > _NUMBER_DIGITS and checksum == _checksum(body):
                found.append((int(body[:_NUMBER_DIGITS], 16), end, body[_NUMBER_DIGITS:]))
            end += 1
        found.sort()
        if found:
            self._number, self._position, _ = found[-1]
        return [record for _, _, record in found]

    def append(self, record: bytes) -> None:
        """Add a record, which must hold no line break. One that is larger than the ring is left out."""
        self._number += 1
        body = b"%0*x%s" % (_NUMBER_DIGITS, self._number, record)
        line = b"\n%s%s\n" % (_checksum(body), body)
        if len(line) > len(self._buffer):
            return
        if self._position + len(line) > len(self._buffer):
            self._position = 0
        self._buffer[self._position : self._position + len(line)] = line
        self._position += len(line) - 1  # the next line begins with this one's last line break
