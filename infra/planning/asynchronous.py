"""The settings of an asynchronous endpoint, whose calls wait in SageMaker's queue and whose results go to S3."""

import copy
from dataclasses import dataclass, fields
from typing import Any

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names, variables
from mainstay.infra.planning.spec import ASYNC, Json, Scaling, Spec, set_field

OUTPUT_PATH = "S3OutputPath"
FAILURE_PATH = "S3FailurePath"
CONCURRENCY = "MaxConcurrentInvocationsPerInstance"
DEFAULT_CONCURRENCY = 32
# SageMaker takes 1 GB, but the server holds each open call's body in memory.
PAYLOAD_BYTES = 64 << 20
_NO_DEADLINE = "0"

# SageMaker's limits: on a body that is not in S3, on a call's wait in the queue, and on its time in the container.
INLINE_BYTES = 128_000
LONGEST_WAIT_SECONDS = 21600
LONGEST_CALL_SECONDS = 3600


@dataclass(frozen=True)
class AsyncOptions:
    """The `--async` options. None leaves a setting alone, and an empty value removes it."""

    asynchronous: bool | None = None
    async_output: str | None = None
    async_failures: str | None = None
    async_concurrency: int | None = None
    async_success_topic: str | None = None
    async_error_topic: str | None = None
    async_kms_key: str | None = None


def apply(base: Spec, options: AsyncOptions, name: str, bucket: str) -> Spec:
    """Return a copy of `base` with the options applied. By default the results of the endpoint go to `bucket`."""
    spec = copy.deepcopy(base)
    if options.asynchronous and not spec.is_async:
        _make_asynchronous(spec, f"s3://{bucket}/{names.async_prefix(name)}", options)
    elif options.asynchronous is False and spec.is_async:
        _make_real_time(spec)
    if not spec.is_async:
        for option in fields(options):
            if getattr(options, option.name):
                raise CommandError(f"--{option.name.replace('_', '-')} goes with --async")
        return spec
    _apply_output(spec.config[ASYNC]["OutputConfig"], options)
    if options.async_concurrency:
        spec.config[ASYNC].setdefault("ClientConfig", {})[CONCURRENCY] = options.async_concurrency
    spec.environment.setdefault(variables.INVOCATION_SECONDS, _NO_DEADLINE)  # each call names its own time limit
    return spec


def _make_asynchronous(spec: Spec, folder: str, options: AsyncOptions) -> None:
    output = options.async_output or f"{folder}outputs/"
    failures = f"{options.async_output or folder}failures/"
    spec.config[ASYNC] = {"OutputConfig": {OUTPUT_PATH: output, FAILURE_PATH: failures}}
    spec.variant.pop("RoutingConfig", None)
    # A queue scales on a metric of its own, so only the limit carries over.
    most = spec.scaling.most if spec.scaling and spec.kind != "serverless" else max(spec.count, 1)
    spec.scaling = Scaling(least=0, most=most)


def _make_real_time(spec: Spec) -> None:
    del spec.config[ASYNC]
    spec.count = max(spec.count, 1)
    scaling = spec.scaling
    spec.scaling = Scaling(least=max(scaling.least, 1), most=scaling.most) if scaling and scaling.most > 1 else None
    spec.environment.pop(variables.INVOCATION_SECONDS, None)
    if spec.environment.get(variables.PAYLOAD_LIMIT) == str(PAYLOAD_BYTES):
        del spec.environment[variables.PAYLOAD_LIMIT]


def _apply_output(output: Json, options: AsyncOptions) -> None:
    if options.async_output:
        if output.get(FAILURE_PATH) == f"{output.get(OUTPUT_PATH)}failures/":
            output[FAILURE_PATH] = f"{options.async_output}failures/"
        output[OUTPUT_PATH] = options.async_output
    set_field(output, FAILURE_PATH, options.async_failures)
    set_field(output, "KmsKeyId", options.async_kms_key)
    topics = output.get("NotificationConfig", {})
    set_field(topics, "SuccessTopic", options.async_success_topic)
    set_field(topics, "ErrorTopic", options.async_error_topic)
    set_field(output, "NotificationConfig", topics if {"SuccessTopic", "ErrorTopic"} & topics.keys() else {})


def fit_server(spec: Spec, deployed: Spec, given: variables.Environment) -> None:
    """Make the server take all that the queue sends, since SageMaker retries no call that it refuses.

    `deployed` is what the options were applied to, and `given` are the variables of this command.
    """
    if not spec.is_async:
        return
    limit = variables.server_settings(spec.environment)[0].max_concurrent_requests
    if not deployed.is_async:
        client = spec.config[ASYNC].setdefault("ClientConfig", {})
        client.setdefault(CONCURRENCY, min(DEFAULT_CONCURRENCY, limit))
    concurrency = facts(spec)["concurrency"] or 0
    if concurrency > limit:
        if variables.first_set(given, variables.CONCURRENT_REQUESTS):
            raise CommandError(
                f"SageMaker would send {concurrency} calls at once, and those over {variables.CONCURRENT_REQUESTS}="
                f"{limit} would fail: raise that, or lower --async-concurrency"
            )
        spec.environment[variables.CONCURRENT_REQUESTS] = str(concurrency)
    if deployed.release_content != spec.release_content:  # no new containers for this alone
        spec.environment.setdefault(variables.PAYLOAD_LIMIT, str(PAYLOAD_BYTES))


def move_paths(spec: Spec, old_name: str, name: str) -> None:
    """Give a copy of the endpoint `old_name` default paths of its own."""
    output = spec.config[ASYNC]["OutputConfig"]
    for key in output.keys() & {OUTPUT_PATH, FAILURE_PATH}:
        output[key] = output[key].replace(f"/{names.async_prefix(old_name)}", f"/{names.async_prefix(name)}")


def facts(spec: Spec) -> dict[str, Any]:
    """Return the settings under the names that `status --json` gives them. All are None on another endpoint."""
    config = spec.config.get(ASYNC, {})
    output = config.get("OutputConfig", {})
    topics = output.get("NotificationConfig", {})
    return {
        "output": output.get(OUTPUT_PATH),
        "failures": output.get(FAILURE_PATH),
        "concurrency": config.get("ClientConfig", {}).get(CONCURRENCY),
        "success_topic": topics.get("SuccessTopic"),
        "error_topic": topics.get("ErrorTopic"),
    }
