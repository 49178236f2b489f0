"""The rates of a uniform batch: its decode and its prefill."""

from bench.gpu.server import BenchServer
from bench.gpu.session import GREEDY, Session
from bench.server import Json
from mainstay.engine.protocol.messages import Sampling

PROMPT_TOKENS, NEW_TOKENS = 512, 96
PREFILL_TOKENS, PREFILLS = 2048, 4


def decode(server: BenchServer, rows: int, prompt_tokens: int = PROMPT_TOKENS, sampling: Sampling = GREEDY) -> Json:
    """Return the rate over the steps in which every row decodes."""
    prompt_tokens = server.prompt_tokens_for(rows, prompt_tokens, NEW_TOKENS)
    if prompt_tokens < 1:
        return {"not_run": "the KV pool is too small"}
    with Session(server.engine_socket) as session:
        streams = session.finish(session.submit(rows, prompt_tokens, NEW_TOKENS, sampling))
    first, last = max(each.arrivals[2] for each in streams), min(each.arrivals[-1] for each in streams)
    steps = [[index for index, at in enumerate(each.arrivals) if first < at <= last] for each in streams]
    if not all(steps):
        raise RuntimeError(f"a batch of {rows} never ran together")
    counted = [index for each in steps for index in each]
    return {
        "tokens_per_s": len(counted) / (last - first),
        "prompt_tokens": prompt_tokens,
        "context_tokens": prompt_tokens + sum(counted) / len(counted),
    }


def prefill(server: BenchServer) -> Json:
    tokens = min(PREFILL_TOKENS, server.connected["max_input_tokens"])
    with Session(server.engine_socket) as session:
        session.finish(session.submit(PREFILLS, tokens, 1))  # cuBLAS loads its kernels for a size on first use
        streams = session.finish(session.submit(PREFILLS, tokens, 1))
    seconds = max(each.arrivals[0] - each.sent for each in streams)
    return {"tokens_per_s": PREFILLS * tokens / seconds, "prompt_tokens": tokens}
