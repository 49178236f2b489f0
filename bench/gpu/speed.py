"""Times a running engine at its own socket, as a worker sees it. So the host's work counts, and HTTP does not."""

import random
import socket
import time
from collections import defaultdict
from pathlib import Path

from engine.messages import Event, Failure, Frames, Submit, Token, frame
from infra.load.workload import ORDINARY_IDS

PROMPT_TOKENS, NEW_TOKENS = 512, 96
PREFILL_TOKENS, PREFILLS = 2048, 4


def _generate(path: Path, requests: int, prompt_tokens: int, new_tokens: int) -> list[list[float]]:
    """For each request, how long after the sending each of its tokens came."""
    prompts = [random.choices(ORDINARY_IDS, k=prompt_tokens) for _ in range(requests)]
    message = frame([Submit(n, n, n, ids, len(ids), len(ids) + new_tokens) for n, ids in enumerate(prompts, 1)])
    frames, arrivals, ended = Frames(list[Event]), defaultdict(list), 0
    with socket.socket(socket.AF_UNIX) as engine:
        engine.connect(str(path))
        engine.recv(1, socket.MSG_PEEK)  # its greeting
        sent = time.monotonic()
        engine.sendall(message)
        while ended < requests:
            if not (data := engine.recv(1 << 20)):
                raise RuntimeError("the engine was replaced while it was being timed")
            now = time.monotonic() - sent
            for event in frames.feed(data):
                if isinstance(event, Failure):
                    raise RuntimeError(event.message)
                if isinstance(event, Token):
                    arrivals[event.ticket].append(now)
                    ended += event.last
    return list(arrivals.values())


def prompt_tokens_for(rows: int, pool_tokens: int) -> int:
    """Shorter where the pool could not hold them all; below 1 where it cannot hold the batch."""
    return min(PROMPT_TOKENS, pool_tokens // rows // 256 * 256 - NEW_TOKENS)


def decode(path: Path, rows: int, prompt_tokens: int) -> dict[str, float]:
    """Over the steps in which every row decodes."""
    arrivals = _generate(path, rows, prompt_tokens, NEW_TOKENS)
    first, last = max(each[2] for each in arrivals), min(each[-1] for each in arrivals)
    steps = [[index for index, at in enumerate(each) if first < at <= last] for each in arrivals]
    if not all(steps):
        raise RuntimeError(f"a batch of {rows} never ran together")
    counted = [index for each in steps for index in each]
    return {
        "tokens_per_s": len(counted) / (last - first),
        "prompt_tokens": prompt_tokens,
        "context_tokens": prompt_tokens + sum(counted) / len(counted),
    }


def prefill(path: Path, longest_tokens: int) -> dict[str, float]:
    tokens = min(PREFILL_TOKENS, longest_tokens)
    _generate(path, PREFILLS, tokens, 1)  # cuBLAS loads its kernels for a size on first use
    seconds = max(each[0] for each in _generate(path, PREFILLS, tokens, 1))
    return {"tokens_per_s": PREFILLS * tokens / seconds, "prompt_tokens": tokens}
