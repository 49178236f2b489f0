"""AWS's event-stream format, which botocore reads but cannot write."""

import struct
import zlib

import msgspec

_STRING = 7


def part(payload: bytes) -> bytes:
    headers = {":event-type": "PayloadPart", ":content-type": "application/octet-stream", ":message-type": "event"}
    return _frame(headers, payload)


def stream_error(code: str, message: str) -> bytes:
    headers = {":exception-type": "ModelStreamError", ":content-type": "application/json", ":message-type": "exception"}
    return _frame(headers, msgspec.json.encode({"ErrorCode": code, "Message": message}))


def _frame(headers: dict[str, str], payload: bytes) -> bytes:
    block = b"".join(
        struct.pack(">B", len(name)) + name.encode() + struct.pack(">BH", _STRING, len(value)) + value.encode()
        for name, value in headers.items()
    )
    prelude = struct.pack(">II", 16 + len(block) + len(payload), len(block))
    return _with_crc(_with_crc(prelude) + block + payload)


def _with_crc(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
