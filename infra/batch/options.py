"""The options of `mainstay batch`."""

import argparse
from pathlib import Path
from typing import NamedTuple

from mainstay.infra.bench import options as bench_options
from mainstay.infra.commands import options
from mainstay.infra.commands.options import matching, number, whole
from mainstay.infra.errors import CommandError
from mainstay.installation import docs_page

URL_CONCURRENCY = 32
TIMEOUT_SECONDS = 3600.0
RETRY_SECONDS = 300.0

_FOR_A_URL = ("api_key", "timeout", "retry_seconds")
_FOR_A_JOB = (
    *("from_endpoint", "assume_tgi", "image", "model", "env", "unset", "plain_secrets", "role", "instance_type"),
    *("instances", "subnets", "security_groups", "ami_version", "tag", "bucket", "skip_checks", "cancel"),
)


class Address(NamedTuple):
    """A server's URL less its route, and whether that route was `/invocations`."""

    base: str
    invocations: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT OUTPUT [options]"
    parser.epilog = f"After an interruption, the same command goes on. See {docs_page('batch.md')}."
    add = parser.add_argument
    add("input", type=_place, metavar="INPUT", help="JSON Lines, a request a line: a file or an s3:// object")
    add("output", type=_output, metavar="OUTPUT", help="a line for each, in order: a file or an s3:// object")
    default = f"Default: {URL_CONCURRENCY}, or 100 for each of a job's instances that has GPUs"
    add("--concurrency", type=whole(1, 4096), metavar="N", help=f"requests at once. {default}")
    options.add_account(parser)
    options.add_dry_run(parser)

    group = parser.add_argument_group("at a running server")
    add = group.add_argument
    add("--url", type=_address, help="such as http://HOST:8080")
    bench_options.add_api_key(group)
    seconds = number(0.001, 86400)
    add("--timeout", type=seconds, metavar="SECONDS", help=f"for one answer. Default: {TIMEOUT_SECONDS:g}")
    default = f"Default: {RETRY_SECONDS:g}"
    add("--retry-seconds", type=seconds, metavar="N", help=f"how long to try a server that is busy or away. {default}")

    add = parser.add_argument_group("in a SageMaker transform job, with options as for deploy").add_argument
    word = matching(r"\S+", "one word")
    add("--from-endpoint", type=options.name, metavar="NAME", help="take what no option names from this endpoint")
    add("--assume-tgi", action="store_true", help="--from-endpoint runs TGI, although its image's name does not say so")
    add("--image", type=word, metavar="URI", help="Mainstay's image, in ECR")
    add("--model", "--model-id", type=matching(r".+", "named"), help="a Hub id, a folder, or an s3:// address")
    add(
        "--env", "-e", type=options.variable, action="append", default=[], metavar="NAME[=VALUE]", help="set a variable"
    )
    add("--unset", type=word, action="append", default=[], metavar="NAME", help="remove one of the endpoint's")
    add("--plain-secrets", action="store_true", help="keep tokens in the model, where DescribeModel shows them")
    add("--role", type=word, help="the execution role's name or ARN")
    add("--instance-type", type=_instance_type, metavar="TYPE", help="such as ml.g6.xlarge")
    add("--instances", type=whole(1, 100), metavar="N", help="that share the records. Default: 1")
    add("--subnets", type=options.ids("subnet"), metavar="IDS", help="of a VPC, with commas between them")
    add("--security-groups", type=options.ids("sg"), metavar="IDS", help="of that VPC")
    add("--ami-version", type=word, metavar="NAME", help="default: the one for the image's CUDA")
    add("--tag", type=options.tag, action="append", default=[], metavar="KEY=VALUE", help="set a tag")
    add("--bucket", type=options.bucket, help="for the job's own files. Default: sagemaker-REGION-ACCOUNT")
    add("--skip-checks", action="store_true", help="do not look at the image, the role or whether the model fits")
    add("--cancel", action="store_true", help="stop the job of OUTPUT, and delete all that was made for it")


def check_together(arguments: argparse.Namespace) -> None:
    for name in _FOR_A_JOB if arguments.url else _FOR_A_URL:
        if getattr(arguments, name):
            rule = "is for a transform job, and does not go with --url" if arguments.url else "needs --url"
            raise CommandError(f"--{name.replace('_', '-')} {rule}")
    if arguments.url and arguments.output.startswith("s3://"):
        raise CommandError("with --url, OUTPUT must be a file of this machine, which can grow line by line")


def _place(text: str) -> str:
    if "://" not in text:
        return text
    return matching(r"s3://[a-z0-9.-]{3,63}/.*[^/]", "a file, or one object as s3://BUCKET/KEY")(text)


def _output(text: str) -> str:
    """Read the output's place. A job is named for it, so a path is made the same from any working directory."""
    if text == "-" or text.endswith("/"):
        raise argparse.ArgumentTypeError(f"must name a file or one object. Given: {text!r}")
    return _place(text) if "://" in text else str(Path(text).expanduser().resolve())


def _address(text: str) -> Address:
    return Address(bench_options.base_url(text), invocations=text.strip().rstrip("/").endswith("/invocations"))


def _instance_type(text: str) -> str:
    return "ml." + text.strip().lower().removeprefix("ml.")
