"""The standard workloads, through the generator of `mainstay bench`.

Here an answer that fails or has another length than was asked for is an error, so every server does the same work.
"""

from functools import partial

from bench.server import Client
from mainstay.infra.bench.apis import Api, OpenAi
from mainstay.infra.bench.generator import Generator
from mainstay.infra.bench.targets import Url
from mainstay.infra.bench.trace import Trace
from mainstay.infra.bench.workload import Request, Workload

varied = partial(Workload, spread=0.25)

WORKLOADS = {
    "single": varied(clients=1, requests=4, prompt_tokens=128, output_tokens=128),
    "chat": varied(clients=32, requests=64, prompt_tokens=128, output_tokens=128),
    "long": varied(clients=8, requests=16, prompt_tokens=1024, output_tokens=32),
    "prefix": varied(clients=8, requests=32, prompt_tokens=32, output_tokens=32, shared_tokens=1024),
}
WARM_UP = varied(clients=4, requests=4, prompt_tokens=32, output_tokens=8)


def complete(client: Client, prompt: list[int], tokens: int, **options: object) -> Trace:
    return _checked(Generator(Url(client.url), OpenAi(extra=options)).send_one(Request(prompt, tokens)))


def run(client: Client, workload: Workload, **options: object) -> list[Trace]:
    return run_on(client, OpenAi(extra=options), workload)


def run_on(client: Client, api: Api, workload: Workload) -> list[Trace]:
    return list(map(_checked, Generator(Url(client.url), api).run(workload)))


def _checked(trace: Trace) -> Trace:
    if not trace.completed:
        raise RuntimeError(f"a request failed: {trace.failure}")
    if trace.counted_tokens != trace.requested_tokens:
        raise RuntimeError(f"an answer had {trace.counted_tokens} tokens instead of {trace.requested_tokens}")
    return trace
