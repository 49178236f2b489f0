"""The options of `mainstay bench`, and the workloads that they come to."""

import argparse
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from mainstay.infra import console
from mainstay.infra.bench import prompts
from mainstay.infra.bench.apis import APIS
from mainstay.infra.bench.prompts import Prompts
from mainstay.infra.bench.search import LatencyTarget
from mainstay.infra.bench.workload import Workload
from mainstay.infra.commands import options
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.spec import Json
from mainstay.installation import install_hint

_ROUTE = re.compile(r"(/v1(/models|(/chat)?/completions)?|/generate(_stream)?|/invocations)?/*$")
_RATE_SECONDS = 60
_PROMPT_TOKENS = 128
_LIMITS = ("first_token_ms", "per_token_ms", "request_ms")
# A trial of the search has at least this many requests, and lasts as long as this many would one after another.
_LEAST_TRIAL_REQUESTS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    tokens = options.whole(1, 10**7)
    add("target", type=_target, metavar="URL|NAME", help="a server's URL, or a SageMaker endpoint's name")
    load = parser.add_mutually_exclusive_group().add_argument
    load("--concurrency", type=_list_of(options.whole(1, 4096)), metavar="N,...", help="clients at once; default: 8")
    load("--rate", type=_list_of(options.number(0.001, 10000)), metavar="R,...", help="or requests a second")
    add("--requests", type=options.whole(1, 10**6), metavar="N", help="default: 4 a client, or a minute of the rate")
    add("--prompts", type=Path, metavar="FILE", help="your own: request bodies as JSON Lines, or a prompt a line")
    add("--prompt-tokens", type=tokens, default=_PROMPT_TOKENS, metavar="N", help="default: 128")
    add("--output-tokens", type=tokens, default=128, metavar="N", help="default: 128")
    add("--shared-tokens", type=options.whole(0, 10**7), default=0, metavar="N", help="a prefix before every prompt")
    add("--spread", type=options.number(0, 1), default=0.0, metavar="SHARE", help="of lengths, either way; default: 0")
    add("--temperature", type=options.number(0, 100), default=0.0, metavar="T", help="default: greedy")
    add("--top-p", type=options.number(0.001, 1), default=1.0, metavar="P")
    add("--extra", type=_json_object, default={}, metavar="JSON", help="more parameters for every request")
    add("--api", choices=APIS, help="default: openai if the server takes token ids there, else tgi")
    add("--model", help="default: the first that the server lists")
    add("--timeout", type=options.number(0.001, 86400), default=300.0, metavar="SECONDS", help="default: 300")
    add("--json", action="store_true", help="print JSON, for scripts")
    add("--plot", type=_plot_path, metavar="FILE", help="draw the results as .png, .svg or .pdf")
    add = parser.add_argument_group("to find the highest rate within a latency target").add_argument
    milliseconds = options.number(0.001, 10**8)
    add("--first-token-ms", type=milliseconds, metavar="MS", help="the longest wait for the first token")
    add("--per-token-ms", type=milliseconds, metavar="MS", help="the longest mean time for each later token")
    add("--request-ms", type=milliseconds, metavar="MS", help="the longest time for a whole answer")
    add("--percentile", type=options.whole(1, 100), default=90, metavar="P", help="of the requests; default: 90")
    add("--instances", type=options.whole(1, 10**4), metavar="N", help="that serve; default: an endpoint's, or 1")
    add_api_key(parser.add_argument_group("for a URL"))
    add = parser.add_argument_group("for an endpoint").add_argument
    add("--region", type=str.strip, help="default: the one that the AWS CLI would use")
    add("--profile", help="a profile of the AWS CLI's")
    add("--component", type=options.name, metavar="NAME", help="default: the endpoint's, if it has just one")
    add("--endpoint-url", type=options.matching(r"https?://\S+", "a URL"), metavar="URL", help="of `mainstay local`")


def add_api_key(group: argparse._ArgumentGroup) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add("--api-key", type=_key, metavar="KEY", help="sent as a bearer token")
    add("--api-key-from", type=_key_from, dest="api_key", metavar="VARIABLE", help="the same, from the environment")


def workloads(arguments: argparse.Namespace) -> list[Workload]:
    if arguments.rate:
        return [workload(arguments, max(round(rate * _RATE_SECONDS), 1), rate=rate) for rate in arguments.rate]
    return [workload(arguments, 4 * clients, clients=clients) for clients in arguments.concurrency or [8]]


def trial(arguments: argparse.Namespace, rate: float, request_seconds: float) -> Workload:
    """Return one load of the search. `request_seconds` is what a request takes alone."""
    seconds = max(_RATE_SECONDS, _LEAST_TRIAL_REQUESTS * request_seconds)
    return workload(arguments, max(round(rate * seconds), _LEAST_TRIAL_REQUESTS), rate=rate)


def workload(
    arguments: argparse.Namespace, requests: int, clients: int | None = None, rate: float | None = None
) -> Workload:
    """Return a load with the lengths that the options give. `--requests` wins over `requests`."""
    lengths = {name: getattr(arguments, name) for name in ("prompt_tokens", "output_tokens", "shared_tokens", "spread")}
    return Workload(requests=arguments.requests or requests, clients=clients, rate=rate, **lengths)


def latency_target(arguments: argparse.Namespace) -> LatencyTarget | None:
    limits_ms = {name: limit for name in _LIMITS if (limit := getattr(arguments, name))}
    if limits_ms and (arguments.rate or arguments.concurrency):
        raise CommandError("with a latency target the search chooses the loads, so leave out --rate and --concurrency")
    return LatencyTarget(limits_ms, arguments.percentile) if limits_ms else None


def own_prompts(arguments: argparse.Namespace) -> Prompts | None:
    if arguments.prompts is None:
        return None
    if arguments.prompt_tokens != _PROMPT_TOKENS or arguments.shared_tokens or arguments.spread:
        raise CommandError("--prompt-tokens, --shared-tokens and --spread shape made-up prompts, and not --prompts")
    return prompts.read(arguments.prompts, arguments.api)


def _target(text: str) -> str:
    """Read an endpoint's name, or a URL."""
    with suppress(argparse.ArgumentTypeError):
        if (name := options.name(text)) != "localhost":
            return name
    return base_url(text, alternative=", or an endpoint's name")


def base_url(text: str, alternative: str = "") -> str:
    """Read a URL, and return it less its route. It is never quoted, since it may hold a password."""
    text = re.sub(r"^(?=(localhost|127\.0\.0\.1|\[::1\])([:/]|$))", "http://", text.strip())
    with suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and re.fullmatch(r"[!-~]+", text):
            url.hostname.encode("idna")
            if url.username is not None or url.query:
                raise argparse.ArgumentTypeError("must have no user, password or query; give a key with --api-key")
            return f"{url.scheme}://{url.netloc}{_ROUTE.sub('', url.path)}"
    raise argparse.ArgumentTypeError(f"must be a URL such as http://HOST:8080{alternative}")


def _list_of(read: Callable[[str], float]) -> Callable[[str], list[float]]:
    return lambda text: list(dict.fromkeys(map(read, text.replace(",", " ").split() or [text])))


def _json_object(text: str) -> Json:
    with suppress(ValueError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    raise argparse.ArgumentTypeError("must be a JSON object")


def _key(text: str) -> str:
    key = re.sub(r"(?i)^bearer +", "", text.strip())
    if not re.fullmatch(r"[ -~]+", key):
        raise argparse.ArgumentTypeError("the key must be one line of ASCII")
    console.hide({"API_KEY": key})
    return key


def _key_from(name: str) -> str:
    if not os.environ.get(name):
        raise argparse.ArgumentTypeError("must name a variable that is set in this shell")
    return _key(os.environ[name])


def _plot_path(text: str) -> Path:
    """Read the chart's path. It is checked now, so that no run is lost to it."""
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"must end in .png, .svg or .pdf. Given: {text!r}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    if not find_spec("matplotlib"):
        raise argparse.ArgumentTypeError(f"needs matplotlib: {install_hint('plot')}")
    return path
