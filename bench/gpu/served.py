"""The real server: answers for transformers to check, its speed, and its heals."""

import json
import random

from bench.gpu import heals, speed
from bench.gpu.job import Job, attempt
from bench.gpu.server import BenchServer
from bench.gpu.session import Session
from bench.report import report
from bench.server import Json
from mainstay.infra.bench.workload import ORDINARY_IDS

PROMPT_TOKENS, NEW_TOKENS = 300, 48


def answer(server: BenchServer) -> Json:
    """Return a request's ids and logprobs. The prompt's come from a prefill, and the rest from replayed decodes."""
    prompt = random.Random(0).choices(ORDINARY_IDS, k=PROMPT_TOKENS)
    parameters = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "decoder_input_details": True}
    reply = server.call("/invocations", {"inputs": prompt, "parameters": parameters})
    if reply.status != 200:
        raise RuntimeError(f"/invocations answered {reply.status}: {reply.body!r}")
    details = reply.json[0]["details"]
    tokens = details["prefill"] + details["tokens"]
    logprobs = [each["logprob"] for each in tokens[1:]]
    return {"ids": [each["id"] for each in tokens], "logprobs": logprobs, "prompt_tokens": PROMPT_TOKENS}


def run(job: Job) -> None:
    with BenchServer(job) as server:
        repeat: Json = {"dtype": server.connected["dtype"], "answers": {"": answer(server)}, "decode": {}}
        job.served.write_text(json.dumps(repeat))
        with attempt("an answer among streams"), Session(server.engine_socket) as session:
            streams = session.submit(job.batches[1] - 2, PROMPT_TOKENS, 8 * NEW_TOKENS)  # so that its graph is padded
            session.wait(lambda: all(each.arrivals for each in streams))
            repeat["answers"]["_among_streams"] = answer(server)
        with attempt("prefill"):
            repeat["prefill"] = speed.prefill(server)
            report(prefill=repeat["prefill"])
        for rows in job.batches:
            with attempt(f"a batch of {rows}"):
                repeat["decode"][rows] = speed.decode(server, rows)
                report(decode=repeat["decode"])
        job.served.write_text(json.dumps(repeat))
        heals.heal_each_fault(server, job)
        repeat["answers"]["_after_heals"] = answer(server)
        job.served.write_text(json.dumps(repeat))
