"""The options of `mainstay deploy`."""

import argparse

import botocore.session

from mainstay.infra.commands import export, options
from mainstay.infra.commands.options import matching, number, whole
from mainstay.infra.planning import asynchronous, autoscaling, capacity
from mainstay.infra.planning.deployment_config import BAKE_SECONDS
from mainstay.infra.planning.overrides import ROUTINGS
from mainstay.infra.planning.spec import GPU_COPY_MEMORY_MB, Alerts
from mainstay.installation import docs_page

_topic = matching(r"(arn:aws[a-z-]*:sns:[a-z0-9-]+:\d{12}:[\w.-]+)?", "the ARN of an SNS topic")
_reservation = matching(r"(arn:aws[a-z-]*:sagemaker:[a-z0-9-]+:\d{12}:[a-z0-9-]{1,14}/\S+)?", "a training plan's ARN")


def _instance_type(text: str) -> str:
    """Read a SageMaker instance type. EC2's name for it will do."""
    name = "ml." + text.strip().lower().removeprefix("ml.")
    model = botocore.session.get_session().get_service_model("sagemaker")
    if name not in model.shape_for("ProductionVariantInstanceType").enum:
        raise argparse.ArgumentTypeError(f"must be one of SageMaker's, such as ml.g6.xlarge. Given: {text!r}")
    return name


def _instance_types(text: str) -> list[str]:
    types = [_instance_type(word) for word in text.replace(",", " ").split() or [text]]
    if len(types) > capacity.MAX_POOLS or len(set(types)) < len(types):
        raise argparse.ArgumentTypeError(f"must be up to {capacity.MAX_POOLS} different types. Given: {text!r}")
    return types


def _rolling_percent(text: str) -> int:
    return 0 if text.strip() == "0" else whole(5, 50)(text)


def _add_async_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(f"asynchronous calls ({docs_page('async.md')})").add_argument
    switch = argparse.BooleanOptionalAction
    add("--async", dest="asynchronous", action=switch, help="queue the calls, and scale from zero on the backlog")
    default = "Default: mainstay-async/NAME/outputs/ in --bucket"
    add("--async-output", type=options.s3_folder, metavar="S3URI", help=f"where the answers go. {default}")
    add("--async-failures", type=options.s3_folder, metavar="S3URI", help="where the errors go. Default: failures/")
    default = f"Default: {asynchronous.DEFAULT_CONCURRENCY}"
    add("--async-concurrency", type=whole(1, 1000), metavar="N", help=f"calls that an instance gets at once. {default}")
    add("--async-success-topic", type=_topic, metavar="ARN", help="the SNS topic that is told of each answer")
    add("--async-error-topic", type=_topic, metavar="ARN", help="the SNS topic that is told of each failure")
    add("--async-kms-key", type=matching(r"[\w:/-]*", "a KMS key"), metavar="KEY", help="encrypts the results")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [options]"
    parser.epilog = (
        f"On an endpoint that exists, whatever no option names stays as it is. See {docs_page('deploy.md')}."
    )
    options.add_common(parser, name_is_optional=True)
    options.add_dry_run(parser)
    add = parser.add_argument
    add(
        "--from-endpoint",
        type=options.name,
        metavar="OLD",
        help="start from this one; without NAME, update it in place",
    )
    add("--export", type=export.path, metavar="FILE", help="write a CloudFormation template instead; - prints it")
    add("--yes", "-y", action="store_true", help="do not ask before --from-endpoint, or replacing what has failed")
    add("--assume-tgi", action="store_true", help="--from-endpoint runs TGI, although its image's name does not say so")
    add("--skip-checks", action="store_true", help="do not look at the image, the role or whether the model fits")
    switch = argparse.BooleanOptionalAction
    count = whole(1, 1000)
    word = matching(r"\S+", "one word")

    add = parser.add_argument_group("what to serve").add_argument
    add("--image", type=word, metavar="URI", help="Mainstay's image, in ECR")
    add(
        "--model", "--model-id", type=matching(r".+", "named"), help="a Hub id, a folder to upload, or an s3:// address"
    )
    add(
        "--env", "-e", type=options.variable, action="append", default=[], metavar="NAME[=VALUE]", help="set a variable"
    )
    add("--unset", type=word, action="append", default=[], metavar="NAME", help="remove a variable")
    add(
        "--plain-secrets",
        action="store_true",
        help="keep the tokens of --env or of a copy in the model, where DescribeModel shows them",
    )
    add("--bucket", type=options.bucket, help="for the upload and for --async. Default: sagemaker-REGION-ACCOUNT")

    add = parser.add_argument_group("where").add_argument
    add("--role", type=word, help="the execution role's name or ARN")
    add(
        "--instance-type",
        type=_instance_types,
        metavar="TYPES",
        help="such as ml.g6.xlarge, or up to five in order of preference, with commas between them",
    )
    default = f"Default with several types: {capacity.DEFAULT_PROVISION_SECONDS}"
    add("--provision-seconds", type=whole(300, 3600), metavar="N", help=f"how long to look for capacity. {default}")
    add("--reservation", type=_reservation, metavar="ARN", help="run only in this training plan's reserved capacity")
    add("--subnets", type=options.ids("subnet"), metavar="IDS", help="of a VPC, with commas between them")
    add("--security-groups", type=options.ids("sg"), metavar="IDS", help="of that VPC")
    add(
        "--kms-key",
        type=str.strip,
        metavar="KEY",
        help="encrypts the EBS volume. It does not cover a local disk, which all GPU types have",
    )
    add("--tag", type=options.tag, action="append", default=[], metavar="KEY=VALUE", help="set a tag")
    add("--untag", action="append", default=[], metavar="KEY", help="remove a tag")
    add("--routing", choices=ROUTINGS, help="default: least-outstanding")
    add("--ami-version", type=word, metavar="NAME", help="default: the one for the image's CUDA")
    add("--startup-seconds", type=whole(60, 3600), metavar="N", help="default: sized to the model")

    add = parser.add_argument_group("how many").add_argument
    add("--instances", type=count, metavar="N", help="a fixed count, without autoscaling. Default: 1")
    add("--max-instances", type=count, metavar="N", help="scale on concurrent requests, up to this many")
    add("--min-instances", type=whole(0, 1000), metavar="N", help="default: 1, or 0 with --async")
    default = f"Default: {autoscaling.DEFAULT_CONCURRENCY:g}"
    add("--target-concurrency", type=number(0.1, 16384), metavar="N", help=f"requests on each instance. {default}")
    add("--scale-to-zero", action=switch, help="through an inference component of the same name")
    add("--serverless", action="store_true", help="with the CPU image")
    add(
        "--memory-mb",
        type=whole(128, 1 << 24),
        metavar="N",
        help=f"serverless (6144), or what a copy that scales to zero reserves ({GPU_COPY_MEMORY_MB} with GPUs)",
    )
    add("--max-concurrency", type=whole(1, 200), metavar="N", help="serverless. Default: 5")

    _add_async_arguments(parser)

    add = parser.add_argument_group("alarms").add_argument
    add("--monitoring", action=switch, help="metrics, their scraping, alarms and a dashboard. Default: on")
    add("--alarm-topic", type=_topic, metavar="ARN", help="the SNS topic that alarms go to")
    default = f"Default: {Alerts().latency_seconds:g}"
    add("--latency-alarm-seconds", type=number(0.001, 3600), metavar="N", help=f"to the first token, p95. {default}")
    default = f"Default: {Alerts().backlog_seconds:g}"
    add("--backlog-alarm-seconds", type=whole(1, 21600), metavar="N", help=f"the oldest queued call's age. {default}")

    add = parser.add_argument_group("this update").add_argument
    default = f"Default: {BAKE_SECONDS}, or the last update's if longer"
    add(
        "--bake-seconds",
        type=whole(0, 3600),
        metavar="N",
        help=f"how long alarms watch the new release before the old one goes. {default}",
    )
    add(
        "--canary-percent",
        type=whole(0, 50),
        metavar="N",
        help="move this share of the traffic first; 0 is all at once",
    )
    add(
        "--rolling-percent",
        type=_rolling_percent,
        metavar="N",
        help="replace this share of the instances at a time (5 to 50), with no second fleet; 0 is blue/green",
    )
    add("--rollback-alarm", action="append", default=[], metavar="NAME", help="an alarm of yours that also rolls back")
