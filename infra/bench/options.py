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
from mainstay.infra.bench.apis import APIS
from mainstay.infra.bench.workload import Workload
from mainstay.infra.commands import options
from mainstay.infra.planning.spec import Json

_ROUTE = re.compile(r"(/v1(/models|(/chat)?/completions)?|/generate(_stream)?|/invocations)?/*$")
_RATE_SECONDS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    tokens = options.whole(1, 10**7)
    add("target", type=_target, metavar="URL|NAME", help="a server's URL, or a SageMaker endpoint's name")
    load = parser.add_mutually_exclusive_group().add_argument
    load("--concurrency", type=_list_of(options.whole(1, 4096)), metavar="N,...", help="clients at once; default: 8")
    load("--rate", type=_list_of(options.number(0.001, 10000)), metavar="R,...", help="or requests a second")
    add("--requests", type=options.whole(1, 10**6), metavar="N", help="default: 4 a client, or a minute of the rate")
    add("--prompt-tokens", type=tokens, default=128, metavar="N", help="default: 128")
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
    key = parser.add_argument_group("for a URL").add_mutually_exclusive_group().add_argument
    key("--api-key", type=_key, metavar="KEY", help="sent as a bearer token")
    key("--api-key-from", type=_key_from, dest="api_key", metavar="VARIABLE", help="the same, from the environment")
    add = parser.add_argument_group("for an endpoint").add_argument
    add("--region", type=str.strip, help="default: the one that the AWS CLI would use")
    add("--profile", help="a profile of the AWS CLI's")
    add("--component", type=options.name, metavar="NAME", help="default: the endpoint's, if it has just one")
    add("--endpoint-url", type=options.matching(r"https?://\S+", "a URL"), metavar="URL", help="of `mainstay local`")


def workloads(arguments: argparse.Namespace) -> list[Workload]:
    lengths = {name: getattr(arguments, name) for name in ("prompt_tokens", "output_tokens", "shared_tokens", "spread")}
    if arguments.rate:
        return [
            Workload(rate=rate, requests=arguments.requests or max(round(rate * _RATE_SECONDS), 1), **lengths)
            for rate in arguments.rate
        ]
    return [
        Workload(clients=clients, requests=arguments.requests or 4 * clients, **lengths)
        for clients in arguments.concurrency or [8]
    ]


def _target(text: str) -> str:
    """Read an endpoint's name, or a URL less its route. It is never quoted, since it may hold a password."""
    text = re.sub(r"^(?=(localhost|127\.0\.0\.1|\[::1\])([:/]|$))", "http://", text.strip())
    with suppress(argparse.ArgumentTypeError):
        return options.name(text)
    with suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and re.fullmatch(r"[!-~]+", text):
            url.hostname.encode("idna")
            if url.username is not None or url.query:
                raise argparse.ArgumentTypeError("must have no user, password or query; give a key with --api-key")
            return f"{url.scheme}://{url.netloc}{_ROUTE.sub('', url.path)}"
    raise argparse.ArgumentTypeError("must be a URL such as http://HOST:8080, or an endpoint's name")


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
        raise argparse.ArgumentTypeError("needs matplotlib: run `pip install '.[plot]'` in Mainstay's source folder")
    return path
