"""`mainstay bench`: finds out how to talk to a server, puts each load on it, and reports."""

import argparse
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from statistics import fmean
from threading import Lock

from tqdm import tqdm

from mainstay.infra import console
from mainstay.infra.aws.runtime import Runtime
from mainstay.infra.bench import options, report, search
from mainstay.infra.bench.apis import APIS, Api
from mainstay.infra.bench.generator import Generator
from mainstay.infra.bench.prompts import Prompts
from mainstay.infra.bench.search import LatencyTarget
from mainstay.infra.bench.summary import spans_ms, summarize
from mainstay.infra.bench.targets import Endpoint, Target, Url
from mainstay.infra.bench.trace import Failure, Trace
from mainstay.infra.bench.workload import Request, Workload
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.spec import Json

add_arguments = options.add_arguments

_PROBE = Workload(requests=1, prompt_tokens=8, output_tokens=2)
_REQUESTS_ALONE = 8
_WRONG_API = (400, 404, 405, 415, 422, 424)


class _Loads:
    """Puts one load after another on the target, and keeps each one's traces and figures under its label."""

    def __init__(self, target: Target, api: Api, own_prompts: Prompts | None, timeout_seconds: float) -> None:
        self.traces: dict[str, list[Trace]] = {}
        self.results: dict[str, Json] = {}
        self._target = target
        self._api = api
        self._own_prompts = own_prompts
        self._timeout_seconds = timeout_seconds

    def run(self, workload: Workload) -> list[Trace]:
        """Send one load. After Ctrl-C, what came until then is kept too."""
        label = f"{workload.rate:g} a second" if workload.rate else f"{workload.clients} at once"
        # To send an arrival again would raise the rate.
        generator = Generator(self._target, self._api, retry_for_seconds=0 if workload.rate else self._timeout_seconds)
        requests = self._own_prompts.draw(workload.output_tokens) if self._own_prompts else workload.draw()
        began = time.monotonic()
        began_cpu = time.process_time()
        try:
            _with_progress(generator, workload, requests, label)
        finally:
            cores = (time.process_time() - began_cpu) / (time.monotonic() - began)
            result = {"workload": asdict(workload), **summarize(generator.traces), "own_cores": round(cores, 3)}
            self.traces[label] = generator.traces
            self.results[label] = result
            for note in report.notes(result):
                console.say(f"{label}: {note}")
        return generator.traces


def run(arguments: argparse.Namespace) -> int:
    latency_target = options.latency_target(arguments)
    own_prompts = options.own_prompts(arguments)
    target = _target(arguments)
    api = _api(target, arguments, own_prompts)
    console.say(f"Loading {arguments.target} through the {api.name} API")
    loads = _Loads(target, api, own_prompts, arguments.timeout)
    found = None
    interrupted = False
    try:
        if latency_target:
            found = _find_highest_rate(loads, latency_target, arguments, arguments.instances or target.instances)
        else:
            for workload in options.workloads(arguments):
                loads.run(workload)
    except KeyboardInterrupt:
        interrupted = True
        console.say("Interrupted: these figures are of what came until then")

    if arguments.json:
        about = {"target": arguments.target, "api": api.name, "model": api.model, "interrupted": interrupted}
        console.show_json(about | {"results": list(loads.results.values())} | ({"search": found} if found else {}))
    else:
        console.show(report.table(loads.results) + (f"\n\n{report.advice(found)}" if found else ""))
    if arguments.plot:
        from mainstay.infra.bench import plot

        lengths = f"{arguments.prompt_tokens} tokens in, {arguments.output_tokens} out"
        plot.draw(loads.traces, f"{arguments.target}: {arguments.prompts or lengths}", arguments.plot)
    if interrupted:
        return 130
    if found:  # a search overloads the server on purpose
        return 0 if found["rate"] else 1
    return 1 if any(result["completed"] < result["sent"] for result in loads.results.values()) else 0


def _find_highest_rate(loads: _Loads, target: LatencyTarget, arguments: argparse.Namespace, instances: int) -> Json:
    """Search for the highest rate that meets the target. It starts from the rate of one client alone."""
    found: Json = {"limits_ms": target.limits_ms, "percentile": target.percentile, "instances": instances}
    one_client = options.workload(arguments, requests=_REQUESTS_ALONE, clients=1)
    alone = loads.run(replace(one_client, requests=_REQUESTS_ALONE))  # --requests is the size of a trial
    if miss := target.miss(alone):
        return found | {"rate": None, "limited_by": miss}
    request_seconds = fmean(spans_ms(alone)["request_ms"]) / 1000

    met: dict[float, list[Trace]] = {}
    missed: dict[float, str] = {}
    rate: float | None = min(1 / request_seconds, search.MAX_RATE)
    while rate:
        rate = float(f"{rate:.3g}")
        traces = loads.run(options.trial(arguments, rate, request_seconds))
        miss = target.miss(traces) or ("requests piled up" if search.falls_behind(traces) else None)
        console.say(f"{rate:g} a second: {f'missed, since {miss}' if miss else 'met'}")
        if miss:
            missed[rate] = miss
        else:
            met[rate] = traces
        rate = search.next_rate(list(met), list(missed))

    found |= {"rate": max(met, default=None), "limited_by": missed[min(missed)] if missed else None}
    if met:
        open_requests = search.mean_open(met[max(met)])
        found["open_requests"] = round(open_requests, 1)
        found["target_concurrency"] = search.target_concurrency(open_requests, instances)
    return found


def _target(arguments: argparse.Namespace) -> Target:
    if "://" in arguments.target:
        if arguments.region or arguments.profile or arguments.component or arguments.endpoint_url:
            raise CommandError(
                "--region, --profile, --component and --endpoint-url go with an endpoint's name, not a URL"
            )
        return Url(arguments.target, arguments.api_key, arguments.timeout)
    if arguments.api_key:
        raise CommandError("an API key goes with a URL: SageMaker passes none on")
    return Endpoint(
        Runtime(arguments.target, arguments.component, arguments.profile, arguments.region, arguments.endpoint_url)
    )


def _api(target: Target, arguments: argparse.Namespace, own_prompts: Prompts | None) -> Api:
    """Return the first API that answers a small request, which also warms the server up."""
    try:
        model = arguments.model or target.model()
    except Failure as unreachable:
        raise CommandError(f"{arguments.target}: {unreachable}") from None
    refusals = []
    probe = next(own_prompts.draw(_PROBE.output_tokens) if own_prompts else _PROBE.draw())
    chosen = own_prompts.api if own_prompts else arguments.api
    for name in [chosen] if chosen else ("openai", "tgi"):
        api = APIS[name](model, arguments.temperature, arguments.top_p, arguments.extra)
        if not (failure := Generator(target, api).send_one(probe).failure):
            return api
        if failure.status in (401, 403):
            raise CommandError(f"{failure}. {'Check the' if arguments.api_key else 'Give its key with'} --api-key")
        refusals.append(f"through the {name} API, {failure}")
        if failure.status not in _WRONG_API:
            break
    raise CommandError(f"a first request failed: {'; '.join(refusals)}")


def _with_progress(generator: Generator, workload: Workload, requests: Iterator[Request], label: str) -> None:
    """Run the workload with a progress bar. Off a terminal it is redrawn rarely, since each redraw stays in the log."""
    seconds = 0.5 if sys.stderr.isatty() else 30
    counting = Lock()
    with tqdm(desc=label, total=workload.requests, unit="request", mininterval=seconds, smoothing=0) as bar:

        def count(_: Trace) -> None:
            with counting:
                bar.update()

        generator.run(workload, count, requests)
