"""An AWS account on loopback, with an image and a role in it, and the commands run against it."""

import hashlib
import json
import re
from typing import NamedTuple

import boto3
import numpy as np
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from botocore.loaders import create_loader
from safetensors.numpy import save
from tokenizers import Tokenizer
from tokenizers.models import BPE

from mainstay.container.config import secrets
from mainstay.infra import cli
from tests import ROOT
from tests.infra.gaps import ACCOUNT, REGION, Gaps, copies

REGISTRY = f"{ACCOUNT}.dkr.ecr.{REGION}.amazonaws.com/mainstay"
GPU_IMAGE, CPU_IMAGE = f"{REGISTRY}:gpu", f"{REGISTRY}:cpu"
ROLE = f"arn:aws:iam::{ACCOUNT}:role/service-role/serving"
BUCKET = f"sagemaker-{REGION}-{ACCOUNT}"
TOPIC = f"arn:aws:sns:{REGION}:{ACCOUNT}:on-call"
TOKEN = "an-unusual/token+1234"

SMALL = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
_READS = ("Describe", "List", "Get", "Head", "BatchGet", "Filter", "Simulate")


_make_client, clients = boto3.Session.client, {}
_loader = create_loader()  # or each command would parse botocore's data again


def _shared_client(session, service, region=REGION, **options):
    """To make its clients would take most of a command's time."""
    if (service, region) not in clients:
        options = {"region_name": region} | options
        clients[service, region] = _make_client(session or boto3.Session(), service, **options)
    return clients[service, region]


def weights(value):
    return save({"weight": np.full(1, value, np.float32)})


def checkpoint(folder, config=SMALL):
    """deploy reads the config and the tokenizer, and of the weights only that their file is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(Tokenizer(BPE({"a": 0}, [])).to_str())
    (folder / "model.safetensors").write_bytes(weights(0))
    return folder


def check_limits(shape, value, path):
    """botocore checks types and minimums. AWS also checks these, as its models state them."""
    limits = shape.metadata
    if shape.type_name == "structure":
        for key, inner in value.items():
            check_limits(shape.members[key], inner, f"{path}.{key}")
    elif shape.type_name == "list":
        for inner in value:
            check_limits(shape.member, inner, path)
    elif shape.type_name == "map":
        for key, inner in value.items():
            check_limits(shape.key, key, path)
            check_limits(shape.value, inner, f"{path}.{key}")
    if "max" in limits:
        assert (len(value) if isinstance(value, str | list | dict) else value) <= limits["max"], path
    if "enum" in limits:
        assert value in limits["enum"], path
    if isinstance(value, str) and "pattern" in limits and not re.search(r"\\[pu]", limits["pattern"]):
        assert re.fullmatch(limits["pattern"], value), path


def documented_policy():
    policies = re.findall(r"```json\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
    return policies[-1]


def documented_actions():
    return set(re.findall(r'"([a-z0-9-]+:[A-Z]\w+)"', documented_policy()))


class Result(NamedTuple):
    status: int
    out: str
    err: str
    calls: list  # those that change something, as (operation, parameters)

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def operations(self):
        return [operation for operation, _ in self.calls]

    def sent(self, operation):
        (parameters,) = [parameters for name, parameters in self.calls if name == operation]
        return parameters


class Cloud:
    def __init__(self, patch, capsys, folder):
        self.gaps = Gaps(patch)
        self.folder = checkpoint(folder)
        self.actions = set()
        self.denied = set()  # operations that the commands may not call
        self._capsys, self._calls, self._stop_after = capsys, None, None
        patch.setattr(boto3.Session, "client", _shared_client)
        patch.setattr("botocore.session.create_loader", lambda _: _loader)
        self._watch(patch)
        self.ecr.create_repository(repositoryName="mainstay")
        self.push("gpu", "13.0")
        self.push("cpu", "none")
        self.make_role("serving", "sagemaker.amazonaws.com")

    def __getattr__(self, service):
        return _shared_client(None, {"scaling": "application-autoscaling"}.get(service, service))

    def _watch(self, patch):
        make = BaseClient._make_api_call

        def watched(client, operation, parameters):
            if self._calls is None:
                return make(client, operation, parameters)
            model = client.meta.service_model
            check_limits(model.operation_model(operation).input_shape, parameters, operation)
            self.actions.add(f"{model.service_name}:{operation}")
            if operation in self.denied:
                raise ClientError({"Error": {"Code": "AccessDeniedException", "Message": "Not allowed"}}, operation)
            reply = make(client, operation, parameters)
            if not operation.startswith(_READS):
                self._calls.append((operation, parameters))
                if operation != "PutObject" and self._stop_after and len(self._calls) >= self._stop_after:
                    raise KeyboardInterrupt
            return reply

        patch.setattr(BaseClient, "_make_api_call", watched)

    def run(self, *argv, stop_after=None):
        """`stop_after` presses Ctrl-C once that many changes have been made."""
        self._calls, self._stop_after = [], stop_after
        try:
            return Result(cli.main([str(each) for each in argv]), *self._capsys.readouterr(), self._calls)
        finally:
            self._calls = None

    def ok(self, *argv):
        result = self.run(*argv)
        assert result.status == 0, result.err
        return result

    def refused(self, *argv):
        """The one line that a refusal ends with. Nothing may have been changed."""
        result = self.run(*argv)
        assert result.status in (1, 2)
        assert result.calls == []
        return result.err.splitlines()[-1]

    def new(self, name="chat"):
        """The command that makes a plain endpoint. An option that is added wins over the same one here."""
        where = ("--role", "serving", "--instance-type", "ml.g5.xlarge")
        return ("deploy", name, "--image", GPU_IMAGE, "--model", self.folder, *where)

    def push(self, tag, cuda, architecture="amd64", note="", reads_secrets=True):
        labels = {"mainstay.cuda": cuda} | ({"mainstay.secrets": "1"} if reads_secrets else {})
        config = {"architecture": architecture, "config": {"Labels": labels if cuda else None}}
        digest = "sha256:" + hashlib.sha256(json.dumps([config, note]).encode()).hexdigest()
        self.gaps.image_configs[digest] = config
        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": {"digest": digest},
            "layers": [{"digest": digest, "size": 1}],
        }
        image = self.ecr.put_image(repositoryName="mainstay", imageManifest=json.dumps(manifest), imageTag=tag)
        return f"{REGISTRY}@{image['image']['imageId']['imageDigest']}"

    def make_role(self, name, trusted):
        statement = {"Effect": "Allow", "Principal": {"Service": trusted}, "Action": "sts:AssumeRole"}
        trust = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        self.iam.create_role(RoleName=name, Path="/service-role/", AssumeRolePolicyDocument=trust)

    def endpoint(self, name="chat"):
        self.gaps.finish()
        return self.sagemaker.describe_endpoint(EndpointName=name)

    def config(self, name="chat"):
        return self.sagemaker.describe_endpoint_config(EndpointConfigName=self.endpoint(name)["EndpointConfigName"])

    def variant(self, name="chat"):
        return self.config(name)["ProductionVariants"][0]

    def model(self, name="chat"):
        variant = self.variant(name)
        component = self.gaps.components.get(name, {})
        host = component.get("Specification") or component.get("Specifications", [variant])[0]
        return self.sagemaker.describe_model(ModelName=variant.get("ModelName") or host["ModelName"])

    def environment(self, name="chat"):
        return self.model(name)["PrimaryContainer"]["Environment"]

    def server_environment(self, name="chat"):
        """As the container has it once it has read its secret."""
        environment = self.environment(name)
        secrets.resolve(environment)
        return environment

    def secrets(self):
        return sorted(each["Name"] for each in self.secretsmanager.list_secrets()["SecretList"])

    def scale(self, count, name="chat"):
        """Do what autoscaling would."""
        self.gaps.finish()
        if name in self.gaps.components:
            self.gaps.components[name]["RuntimeConfig"] = copies(count)
            return
        capacity = [{"VariantName": self.variant(name)["VariantName"], "DesiredInstanceCount": count}]
        self.sagemaker.update_endpoint_weights_and_capacities(EndpointName=name, DesiredWeightsAndCapacities=capacity)
        self.gaps.finish()

    def tags(self, name="chat"):
        tags = self.sagemaker.list_tags(ResourceArn=self.endpoint(name)["EndpointArn"])["Tags"]
        return {tag["Key"]: tag["Value"] for tag in tags}

    def reserve(self, name="plan", count=4, instance_type="ml.g5.xlarge", **more):
        """Make a training plan, and return its ARN."""
        counts = {"TotalInstanceCount": count, "AvailableInstanceCount": count}
        blocks = {"ReservedCapacitySummaries": [{"InstanceType": instance_type}]}
        self.gaps.training_plans[name] = {"Status": "Active", "TargetResources": ["endpoint"]} | counts | blocks | more
        return f"arn:aws:sagemaker:{REGION}:{ACCOUNT}:training-plan/{name}"

    def is_woken(self, name="chat"):
        """Whether the wake alarm sets off the wake policy, as that is now."""
        policies = self.scaling.describe_scaling_policies(ServiceNamespace="sagemaker")["ScalingPolicies"]
        own = [each for each in policies if name in each["ResourceId"] and each["PolicyName"] == "mainstay-wake"]
        return self.alarms()[f"mainstay/{name}/wake"]["AlarmActions"] == [each["PolicyARN"] for each in own]

    def alarms(self):
        return {alarm["AlarmName"]: alarm for alarm in self.cloudwatch.describe_alarms()["MetricAlarms"]}

    def scalable(self):
        """Each target's limits, policies and scheduled actions."""

        def of(kind, target, key):
            where = {"ServiceNamespace": "sagemaker", "ResourceId": target["ResourceId"]}
            found = getattr(self.scaling, f"describe_{kind}")(**where)[kind.title().replace("_", "")]
            return sorted(each[key] for each in found if each["ResourceId"] == target["ResourceId"])

        return {
            each["ResourceId"]: (
                each["MinCapacity"],
                each["MaxCapacity"],
                of("scaling_policies", each, "PolicyName") + of("scheduled_actions", each, "ScheduledActionName"),
            )
            for each in self.scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
        }

    def objects(self):
        buckets = [bucket["Name"] for bucket in self.s3.list_buckets()["Buckets"]]
        listed = {bucket: self.s3.list_objects_v2(Bucket=bucket).get("Contents", []) for bucket in buckets}
        return sorted(f"s3://{bucket}/{each['Key']}" for bucket in buckets for each in listed[bucket])

    def inventory(self):
        """The name of everything that deploy can make."""
        self.gaps.finish()
        configs = self.sagemaker.list_endpoint_configs()["EndpointConfigs"]
        return {
            *(f"endpoint {each['EndpointName']}" for each in self.sagemaker.list_endpoints()["Endpoints"]),
            *(f"config {each['EndpointConfigName']}" for each in configs),
            *(f"model {each['ModelName']}" for each in self.sagemaker.list_models()["Models"]),
            *(f"component {name}" for name in self.gaps.components),
            *(f"alarm {name}" for name in self.alarms() if not name.startswith("TargetTracking")),
            *(f"dashboard {each['DashboardName']}" for each in self.cloudwatch.list_dashboards()["DashboardEntries"]),
            *(f"scaling {name} {found}" for name, found in self.scalable().items()),
            *(f"secret {name}" for name in self.secrets()),
            *self.objects(),
        }

    def tgi(self, name="old", env=(), scaled=True, variant=(), container=(), model=(), **config):
        """An endpoint as the SageMaker SDK makes one for TGI."""
        self.s3.create_bucket(Bucket="models")
        for path in self.folder.iterdir():
            self.s3.put_object(Bucket="models", Key=f"llama/{path.name}", Body=path.read_bytes())
        data = {"S3Uri": "s3://models/llama/", "S3DataType": "S3Prefix", "CompressionType": "None"}
        variables = {"HF_MODEL_ID": "/opt/ml/model", "SM_NUM_GPUS": "1", "MAX_INPUT_LENGTH": "2047", "HF_TOKEN": TOKEN}
        self.sagemaker.create_model(
            ModelName=f"{name}-tgi",
            ExecutionRoleArn=ROLE,
            PrimaryContainer={
                "Image": "763104351884.dkr.ecr.us-east-1.amazonaws.com/huggingface-pytorch-tgi-inference:2.4.0",
                "Environment": variables | {"MESSAGES_API_ENABLED": "true"} | dict(env),
                "ModelDataSource": {"S3DataSource": data},
            }
            | dict(container),
            **{"VpcConfig": {"Subnets": ["subnet-1", "subnet-2"], "SecurityGroupIds": ["sg-1"]}} | dict(model),
        )
        hosted = {"VariantName": "primary", "ModelName": f"{name}-tgi", "InstanceType": "ml.g5.2xlarge"}
        hosted |= {"InitialInstanceCount": 2, "ContainerStartupHealthCheckTimeoutInSeconds": 900} | dict(variant)
        if "InstancePools" in hosted:
            del hosted["InstanceType"]
        self.sagemaker.create_endpoint_config(
            EndpointConfigName=f"{name}-tgi", **{"ProductionVariants": [hosted], "KmsKeyId": "alias/models"} | config
        )
        tags = [{"Key": "team", "Value": "search"}, {"Key": "aws:cloudformation:stack-name", "Value": "legacy"}]
        self.sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=f"{name}-tgi", Tags=tags)
        self.gaps.finish()
        where = {
            "ServiceNamespace": "sagemaker",
            "ResourceId": f"endpoint/{name}/variant/primary",
            "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
        }
        if scaled:
            dimensions = [{"Name": "EndpointName", "Value": name}]
            metric = {
                "MetricName": "GPUUtilization",
                "Namespace": "x",
                "Statistic": "Average",
                "Dimensions": dimensions,
            }
            self.scaling.register_scalable_target(**where, MinCapacity=2, MaxCapacity=6)
            self.scaling.put_scaling_policy(
                **where,
                PolicyName="busy",
                PolicyType="TargetTrackingScaling",
                TargetTrackingScalingPolicyConfiguration={"TargetValue": 70.0, "CustomizedMetricSpecification": metric},
            )
            self.scaling.put_scheduled_action(
                **where,
                ScheduledActionName="mornings",
                Schedule="cron(0 7 * * ? *)",
                StartTime="2026-01-01T00:00:00Z",
                ScalableTargetAction={"MinCapacity": 4},
            )
        return where
