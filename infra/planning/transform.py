"""Plans a batch transform job: the parts that its input is cut into, its model, and the calls that start it.

SageMaker keeps the answers to an object only if all of it succeeded, and gives each object to one instance. So the
records go in parts, each named for its range. A later job gets only the ranges that have no answers.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from mainstay.handler.protocol import batch_calls, batch_lines
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import instances, names, sizing, variables
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import Json, Spec
from mainstay.infra.planning.steps import Call, call

PART_RECORDS = 2000
BUSY = ("InProgress", "Stopping")
# Transform jobs have AMIs of their own, and the default ones have older drivers than either image needs.
_AMIS = {sizing.AMIS["12"]: "al2-ami-sagemaker-batch-gpu-535", sizing.AMIS["13"]: "al2-ami-sagemaker-batch-gpu-580"}
_LONGEST_CALL = {"InvocationsTimeoutInSeconds": 3600, "InvocationsMaxRetries": 3}
_PART = re.compile(r"(\d+)-(\d+)\.jsonl(\.out)?")


class Work(NamedTuple):
    """Where a run keeps all that it makes. `id` is named for the output, and stands where an endpoint's would."""

    id: EndpointId
    bucket: str
    records_digest: str
    model_digest: str

    @property
    def prefix(self) -> str:
        return f"{self.id.upload_prefix}{self.records_digest}/"

    @property
    def records_prefix(self) -> str:
        return f"{self.prefix}records/"

    @property
    def answers_prefix(self) -> str:
        return f"{self.prefix}answers-{self.model_digest}/"

    @property
    def answers_uri(self) -> str:
        return f"s3://{self.bucket}/{self.answers_prefix}"

    def part_key(self, part: range) -> str:
        return f"{self.records_prefix}{part.start:09}-{part.stop:09}.jsonl"

    def job_name(self, number: int) -> str:
        """Return the name of a job. SageMaker never forgets one, so each try has a number."""
        return f"{self.id.name}-{number}"

    def parts(self, keys: Iterable[str]) -> dict[range, str]:
        """Return the parts of the input among these keys, in order, each with its key."""
        return _parts_under(self.records_prefix, keys)

    def answered(self, keys: Iterable[str]) -> dict[range, str]:
        """Return likewise the parts that have answers."""
        return _parts_under(self.answers_prefix, keys)


def _parts_under(prefix: str, keys: Iterable[str]) -> dict[range, str]:
    matches = {key: _PART.fullmatch(key.rpartition("/")[2]) for key in sorted(keys) if key.startswith(prefix)}
    return {range(int(match[1]), int(match[2])): key for key, match in matches.items() if match}


def run_name(output: str) -> str:
    return names.by_content("batch", output)


def gaps(wanted: range, answered: Iterable[range]) -> list[range]:
    """Return the ranges of `wanted` that no answered part covers. The parts come in order."""
    found = []
    position = wanted.start
    for part in answered:
        found.append(range(position, part.start))
        position = max(position, part.stop)
    return list(filter(None, [*found, range(position, wanted.stop)]))


def cut(missing: list[range], instance_count: int) -> list[range]:
    """Return parts of about one size, and as many as the instances can share evenly."""
    total = sum(map(len, missing))
    parts_each = math.ceil(total / (PART_RECORDS * instance_count))
    size = math.ceil(total / (parts_each * instance_count))
    return [gap[start : start + size] for gap in missing for start in range(0, len(gap), size)]


def drop_data_source(spec: Spec) -> None:
    """Have the container fetch a model that an endpoint would get mounted. A job gets only archives mounted."""
    if spec.container.get("AdditionalModelDataSources"):
        raise CommandError("the model has AdditionalModelDataSources, which a transform job cannot: pass --model alone")
    uri = spec.data_uri or ""
    if not spec.container.pop("ModelDataSource", None):
        return
    if uri.endswith((".tar.gz", ".tgz")):
        spec.container["ModelDataUrl"] = uri
        return
    instead = f"pass a folder or a .tar.gz as --model, since a transform job does not mount {uri}"
    if spec.model.get("EnableNetworkIsolation"):
        raise CommandError(f"the container has no network, so {instead}")
    subpath = variables.in_mount(variables.model_id(spec.environment) or variables.MOUNT)
    if subpath is not None:
        variables.set_model_id(spec.environment, uri + subpath if uri.endswith("/") else uri)
    if mounted := [name for name, value in spec.environment.items() if variables.MOUNT in value]:
        raise CommandError(f"{mounted[0]} names a file in {variables.MOUNT}: {instead}")


def calls_for(spec: Spec, largest_record_bytes: int, concurrency: int | None) -> batch_calls.Calls:
    """Return how SageMaker is to call each container: with the smallest payload that every record fits."""
    payload_mb = math.ceil(largest_record_bytes / batch_calls.MB)
    if payload_mb > batch_calls.MAX_MB:
        raise CommandError(f"the largest record has {payload_mb} MB, and SageMaker takes {batch_calls.MAX_MB}")
    if concurrency and concurrency > (most := batch_calls.MAX_MB // payload_mb):
        raise CommandError(f"SageMaker takes a --concurrency of at most {most} for records of up to {payload_mb} MB")
    settings, _ = variables.server_settings(spec.environment)
    slots = settings.max_concurrent_requests
    return batch_calls.choose(slots, spec.machines[0].gpus > 0, concurrency=concurrency, payload_mb=payload_mb)


def model_name(work: Work, spec: Spec) -> str:
    return names.by_content(work.id.name, spec.model)


def create_model(work: Work, spec: Spec) -> Call:
    return call("sagemaker", "create_model", **spec.model_arguments(model_name(work, spec)), Tags=_tags(work, spec))


def create_job(work: Work, number: int, spec: Spec, instance_count: int, calls: batch_calls.Calls) -> Call:
    instance_type = spec.variant["InstanceType"]
    resources: Json = {"InstanceType": instance_type, "InstanceCount": instance_count}
    if ami := spec.variant.get(sizing.AMI):
        resources["TransformAmiVersion"] = _AMIS.get(ami, ami)
    if "KmsKeyId" in spec.config and not instances.has_local_disk(instance_type):
        resources["VolumeKmsKeyId"] = spec.config["KmsKeyId"]
    source = {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": f"s3://{work.bucket}/{work.records_prefix}"}}
    return call(
        "sagemaker",
        "create_transform_job",
        TransformJobName=work.job_name(number),
        ModelName=model_name(work, spec),
        BatchStrategy="SingleRecord",
        MaxConcurrentTransforms=calls.concurrency,
        MaxPayloadInMB=calls.payload_mb,
        ModelClientConfig=_LONGEST_CALL,
        TransformInput={"DataSource": source, "ContentType": batch_lines.CONTENT_TYPE, "SplitType": "Line"},
        TransformOutput={"S3OutputPath": work.answers_uri, "Accept": batch_lines.CONTENT_TYPE, "AssembleWith": "Line"},
        TransformResources=resources,
        Tags=_tags(work, spec),
    )


def _tags(work: Work, spec: Spec) -> list[dict[str, str]]:
    return names.tag_list(names.within_limit(spec.tags | names.owner_tags(work.id.name)))
