"""`mainstay bench`: finds out how to talk to a server, puts each load on it, and reports."""

import argparse
import sys
import time
from dataclasses import asdict
from threading import Lock

from tqdm import tqdm

from mainstay.infra import console
from mainstay.infra.aws.runtime import Runtime
from mainstay.infra.bench import options
from mainstay.infra.bench.apis import APIS, Api
from mainstay.infra.bench.generator import Generator
from mainstay.infra.bench.summary import summarize
from mainstay.infra.bench.targets import Endpoint, Target, Url
from mainstay.infra.bench.trace import Failure, Trace
from mainstay.infra.bench.workload import Workload
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.spec import Json

add_arguments = options.add_arguments

_PROBE = Workload(requests=1, prompt_tokens=8, output_tokens=2)
_WRONG_API = (400, 404, 405, 415, 422)


def run(arguments: argparse.Namespace) -> int:
    target = _target(arguments)
    api = _api(target, arguments)
    console.say(f"Loading {arguments.target} through the {api.name} API")
    loads: dict[str, list[Trace]] = {}
    results = []
    interrupted = False
    for workload in options.workloads(arguments):
        label = f"{workload.rate:g} a second" if workload.rate else f"{workload.clients} at once"
        # To send an arrival again would raise the rate.
        generator = Generator(target, api, retry_for_seconds=0 if workload.rate else arguments.timeout)
        began = time.monotonic()
        began_cpu = time.process_time()
        try:
            _with_progress(generator, workload, label)
        except KeyboardInterrupt:
            interrupted = True
        cores = (time.process_time() - began_cpu) / (time.monotonic() - began)
        loads[label] = generator.traces
        results.append({"workload": asdict(workload), **summarize(generator.traces), "own_cores": round(cores, 3)})
        for note in _notes(results[-1]):
            console.say(f"{label}: {note}")
        if interrupted:
            console.say("Interrupted: these figures are of what came until then")
            break
    if arguments.json:
        about = {"target": arguments.target, "api": api.name, "model": api.model, "interrupted": interrupted}
        console.show_json(about | {"results": results})
    else:
        console.show(_table(dict(zip(loads, results, strict=True))))
    if arguments.plot:
        from mainstay.infra.bench import plot

        plot.draw(
            loads,
            f"{arguments.target}: {arguments.prompt_tokens} tokens in, {arguments.output_tokens} out",
            arguments.plot,
        )
    if interrupted:
        return 130
    return 1 if any(result["completed"] < result["sent"] for result in results) else 0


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


def _api(target: Target, arguments: argparse.Namespace) -> Api:
    """Return the first API that answers a small request, which also warms the server up."""
    try:
        model = arguments.model or target.model()
    except Failure as unreachable:
        raise CommandError(f"{arguments.target}: {unreachable}") from None
    refusals = []
    for name in [arguments.api] if arguments.api else APIS:
        api = APIS[name](model, arguments.temperature, arguments.top_p, arguments.extra)
        if not (failure := Generator(target, api).send_one(next(_PROBE.draw())).failure):
            return api
        if failure.status in (401, 403):
            raise CommandError(f"{failure}. {'Check the' if arguments.api_key else 'Give its key with'} --api-key")
        refusals.append(f"through the {name} API, {failure}")
        if failure.status not in _WRONG_API:
            break
    raise CommandError(f"a first request failed: {'; '.join(refusals)}")


def _with_progress(generator: Generator, workload: Workload, label: str) -> None:
    """Run the workload with a progress bar. Off a terminal it is redrawn rarely, since each redraw stays in the log."""
    seconds = 0.5 if sys.stderr.isatty() else 30
    counting = Lock()
    with tqdm(desc=label, total=workload.requests, unit="request", mininterval=seconds, smoothing=0) as bar:

        def count(_: Trace) -> None:
            with counting:
                bar.update()

        generator.run(workload, count)


def _notes(result: Json) -> list[str]:
    """Return warnings of all that makes the figures mean less than they seem to."""
    errors = list(result["errors"].items())
    notes = [f"{count} failed: {error}" for error, count in errors[:5]]
    if others := sum(count for _, count in errors[5:]):
        notes.append(f"{others} failed in other ways, which --json lists")
    if result["refusals"]:
        notes.append(f"the server was too busy to take a request {result['refusals']} times")
    if result["short"]:
        notes.append(f"{result['short']} answers ended early, and only the tokens that came are counted")
    if result["uncounted"]:
        notes.append(f"{result['uncounted']} answers had no count of their tokens, so each event is taken for one")
    if result["sent"] < (result["workload"]["clients"] or 0):
        notes.append(f"only {result['sent']} requests were sent, so fewer ran at once")
    if result["own_cores"] > 0.7:
        notes.append(f"this command used {result['own_cores']:.0%} of a core, so it may be the limit itself")
    return notes


def _table(results: dict[str, Json]) -> str:
    def spread(figures: Json | None, digits: int) -> str:
        return " / ".join(f"{figures[name]:.{digits}f}" for name in ("p50", "p90", "p99")) if figures else "-"

    rows = [
        ("", "", "Requests", "Output tokens", "First token, ms", "Between tokens, ms"),
        ("Load", "Completed", "a second", "a second", "p50 / p90 / p99", "p50 / p90 / p99"),
    ]
    for label, result in results.items():
        rates = f"{result['requests_per_s']:.2f}", f"{result['output_tokens_per_s']:.1f}"
        latencies = spread(result["first_token_ms"], 0), spread(result["between_tokens_ms"], 1)
        rows.append((label, f"{result['completed']} of {result['sent']}", *rates, *latencies))
    return console.table(rows)
