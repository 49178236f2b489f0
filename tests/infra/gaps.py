"""Teaches moto what it lacks of SageMaker, where a flow needs state that botocore's Stubber cannot keep.

It takes time to create and update, can fail and roll back, and refuses what SageMaker is documented to refuse.
"""

import base64
import json
import math
import re
import time
from datetime import UTC, datetime

from moto.applicationautoscaling import models as scaling_models
from moto.applicationautoscaling.responses import ApplicationAutoScalingResponse
from moto.cloudwatch.models import cloudwatch_backends
from moto.core import DEFAULT_ACCOUNT_ID as ACCOUNT
from moto.core.responses import ActionResult
from moto.ecr.responses import ECRResponse
from moto.iam.responses import IamResponse
from moto.logs.models import logs_backends
from moto.s3.models import s3_backends
from moto.sagemaker.exceptions import ValidationError
from moto.sagemaker.models import FakeEndpointConfig
from moto.sagemaker.responses import SageMakerResponse

REGION = "us-east-1"


def refuse(condition, message):
    if condition:
        raise ValidationError(message)


def check_step(size, count, least_percent):
    """A step is whole instances or copies, and at most half of them."""
    step = math.ceil(size["Value"] * count / 100) if size["Type"] == "CAPACITY_PERCENT" else size["Value"]
    refuse(not least_percent * count <= 100 * step <= 50 * count, f"A step of {step} in {count} is out of range")


def copies(count):
    return {"DesiredCopyCount": count, "CurrentCopyCount": count}


def types_of(variant):
    return [host.get("InstanceType") for host in variant.get("InstancePools", [variant])]


def write_log(group, stream, lines, seconds):
    logs = logs_backends[ACCOUNT][REGION]
    if group not in logs.groups:
        logs.create_log_group(group, {})
    logs.create_log_stream(group, stream)
    logs.put_log_events(group, stream, [{"timestamp": int(seconds * 1000), "message": line} for line in lines])


class Gaps:
    def __init__(self, patch):
        self.failures = []  # for each coming rollout: None, or the reason that it fails
        self.container_log = []  # what the next container writes
        self.image_configs = {}
        self.components = {}
        self.training_plans = {}
        self.fleets = []  # the size of each fleet that an update started
        self.simulation = {"EvalDecision": "implicitDeny"}  # of the role's own policies
        self._pending = {}
        self._described = {}
        self._streams = 0
        for name in dir(self):
            if name.startswith("on_"):
                patch.setattr(SageMakerResponse, name[3:], self._handler(name), raising=False)
        patch.setattr(FakeEndpointConfig, "validate_instance_type", lambda *_: None)
        patch.setattr(ApplicationAutoScalingResponse, "_validate_params", lambda *_: None)
        patch.setattr(scaling_models, "_target_params_are_valid", lambda *_: True)
        patch.setattr(ECRResponse, "get_download_url_for_layer", lambda reply: self._link(reply), raising=False)
        patch.setattr(IamResponse, "simulate_principal_policy", lambda _: self._simulate(), raising=False)

    def _simulate(self):
        return ActionResult({"EvaluationResults": [{"EvalActionName": "any", **self.simulation}]})

    def _handler(self, name):
        original = getattr(SageMakerResponse, name[3:], None)

        def handle(response):
            self.backend, self._moto = response.sagemaker_backend, lambda: original(response)
            result = getattr(self, name)(**json.loads(response.body))
            return result if isinstance(result, ActionResult) else ActionResult(result or {})

        return handle

    def _link(self, response):
        config = json.dumps(self.image_configs[json.loads(response.body)["layerDigest"]]).encode()
        return ActionResult({"downloadUrl": "data:;base64," + base64.b64encode(config).decode()})

    def _begin(self, log_group, deployment=None):
        """Start a container, and say why the rollout will fail, if it will."""
        alarms = cloudwatch_backends[ACCOUNT][REGION].alarms
        for alarm in (deployment or {}).get("AutoRollbackConfiguration", {}).get("Alarms", []):
            refuse(alarm["AlarmName"] not in alarms, "One or more alarms do not exist")
            refuse(alarms[alarm["AlarmName"]].state_value == "ALARM", "One or more alarms are in ALARM")
        if self.container_log:
            self._streams += 1
            write_log(log_group, f"AllTraffic/i-{self._streams}", self.container_log, time.time())
            self.container_log = []
        return self.failures.pop(0) if self.failures else None

    def _busy(self, key, now, then):
        """Two looks show `now`; after them, `then` has happened."""
        self._pending[key] = [2, now, then]

    def _look(self, key):
        if key not in self._pending:
            return {}
        self._pending[key][0] -= 1
        if self._pending[key][0] >= 0:
            return self._pending[key][1]
        self._pending.pop(key)[2]()
        return {}

    def finish(self):
        """Let time pass."""
        while self._pending:
            self._look(next(iter(self._pending)))

    def on_create_model(self, ModelName, EnableNetworkIsolation=False, **_):
        refuse(ModelName in self.backend._models, "Cannot create already existing model")
        result = self._moto()
        model = self.backend._models[ModelName]
        model.enable_network_isolation = EnableNetworkIsolation
        for container in model.containers or [model.primary_container]:
            container.setdefault("Mode", "SingleModel")
        return result

    def on_create_endpoint_config(self, EndpointConfigName, ProductionVariants, Tags=(), **rest):
        refuse(EndpointConfigName in self.backend.endpoint_configs, "Cannot create already existing configuration")
        for variant in ProductionVariants:
            if pools := variant.get("InstancePools"):
                refuse("InstanceType" in variant, "Give either InstanceType or InstancePools")
                variant["InstanceType"] = pools[0]["InstanceType"]  # moto needs one, until it has made the config
            fixed_disk = "ServerlessConfig" in variant or variant["InstanceType"].startswith(("ml.g", "ml.p"))
            refuse(fixed_disk and "VolumeSizeInGB" in variant, "VolumeSize is not allowed for this instance type")
            refuse("ModelName" not in variant and "ExecutionRoleArn" not in rest, "ExecutionRoleArn is required")
            if "ModelName" in variant:
                model = self.backend.describe_model(variant["ModelName"])
                refuse(
                    "ServerlessConfig" in variant and "ModelDataSource" in (model.primary_container or {}),
                    "Unsupported",
                )
            variant.setdefault("InitialVariantWeight", 1.0)
            variant |= {"VolumeSizeInGB": 250} if fixed_disk else {}
        config = FakeEndpointConfig(ACCOUNT, REGION, EndpointConfigName, ProductionVariants, None, None, Tags, None)
        for variant in ProductionVariants:
            if "InstancePools" in variant:
                del variant["InstanceType"]
        self.backend.endpoint_configs[EndpointConfigName] = config
        self._described[EndpointConfigName] = rest
        return config.response_create

    def on_describe_endpoint_config(self, EndpointConfigName):
        return self.backend.describe_endpoint_config(EndpointConfigName) | self._described[EndpointConfigName]

    def on_delete_endpoint_config(self, EndpointConfigName):
        used = [endpoint.endpoint_config_name for endpoint in self.backend.endpoints.values()]
        assert EndpointConfigName not in used, "SageMaker allows this, and loses sight of the endpoint's instances"
        return self._moto()

    def _serve(self, endpoint, config_name, count=None):
        (variant, *_) = self.backend.endpoint_configs[config_name].production_variants
        variant = variant | ({} if count is None else {"InitialInstanceCount": count})
        endpoint.endpoint_config_name = config_name
        endpoint.production_variants = endpoint._process_production_variants([variant])
        if count == 0:  # moto leaves that out
            endpoint.production_variants[0] |= {"CurrentInstanceCount": 0, "DesiredInstanceCount": 0}
        if "ManagedInstanceScaling" in variant:
            endpoint.production_variants[0]["ManagedInstanceScaling"] = variant["ManagedInstanceScaling"]

        if pools := variant.get("InstancePools"):  # the preferred types are always short
            counts = [0] * (len(pools) - 1) + [variant["InitialInstanceCount"]]
            endpoint.production_variants[0]["InstancePools"] = [
                {"InstanceType": pool["InstanceType"], "CurrentInstanceCount": running}
                for pool, running in zip(pools, counts, strict=True)
            ]
        if reservation := variant.get("CapacityReservationConfig"):
            plan = self.training_plans[reservation["MlReservationArn"].rpartition("/")[2]]
            free = {"AvailableInstanceCount": plan["TotalInstanceCount"] - variant["InitialInstanceCount"]}
            endpoint.production_variants[0]["CapacityReservationConfig"] = reservation | free

    def on_describe_training_plan(self, TrainingPlanName):
        refuse(TrainingPlanName not in self.training_plans, "Could not find training plan")
        return self.training_plans[TrainingPlanName] | {"TrainingPlanName": TrainingPlanName}

    def _queue_of(self, config_name):
        return self._described[config_name].get("AsyncInferenceConfig")

    def on_create_endpoint(self, EndpointName, EndpointConfigName, **_):
        refuse(EndpointName in self.backend.endpoints, "Cannot create already existing endpoint")
        result = self._moto()
        endpoint = self.backend.endpoints[EndpointName]
        self._serve(endpoint, EndpointConfigName)
        if reason := self._begin(f"/aws/sagemaker/Endpoints/{EndpointName}"):
            endpoint.endpoint_status, endpoint.failure_reason = "Failed", reason
        self._busy(EndpointName, {"EndpointStatus": "Creating"}, lambda: None)
        return result

    def on_describe_endpoint(self, EndpointName):
        busy = self._look(EndpointName)
        described = self.backend.describe_endpoint(EndpointName)
        last = getattr(self.backend.endpoints[EndpointName], "last_deployment", None)
        described |= {"AsyncInferenceConfig": self._queue_of(described["EndpointConfigName"])}
        return described | ({"LastDeploymentConfig": last} if last else {}) | busy

    def _idle(self, name):
        self.backend.describe_endpoint(name)
        refuse(name in self._pending, "Cannot update in-progress endpoint")
        return self.backend.endpoints[name]

    def on_update_endpoint(self, EndpointName, EndpointConfigName, RetainAllVariantProperties=False, **rest):
        endpoint = self._idle(EndpointName)
        refuse(endpoint.endpoint_status == "Failed", "Cannot update failed endpoint")
        refuse(endpoint.endpoint_config_name == EndpointConfigName, "The configuration is already in use")
        old, new = (
            self.backend.endpoint_configs[name].production_variants[0]
            for name in (endpoint.endpoint_config_name, EndpointConfigName)
        )
        refuse(old["VariantName"] != new["VariantName"], "The variant's name must stay")
        scaled = scaling_models.applicationautoscaling_backends[ACCOUNT][REGION].describe_scalable_targets(
            "sagemaker", [f"endpoint/{EndpointName}/variant/{old['VariantName']}"], None
        )
        refuse(scaled and types_of(old) != types_of(new), "Deregister the variant from autoscaling first")
        queues = {bool(self._queue_of(name)) for name in (endpoint.endpoint_config_name, EndpointConfigName)}
        refuse(len(queues) > 1, "The AsyncInferenceConfig parameter cannot be added or removed")
        count = endpoint.production_variants[0].get("DesiredInstanceCount") if RetainAllVariantProperties else None
        self.fleets.append(new.get("InitialInstanceCount") if count is None else count)
        deployment = rest.get("DeploymentConfig", {})
        steps = deployment.get("BlueGreenUpdatePolicy", {}).get("TrafficRoutingConfiguration", {})
        steps = steps | deployment.get("RollingUpdatePolicy", {})
        for key, least_percent in {"CanarySize": 0, "LinearStepSize": 10, "MaximumBatchSize": 5}.items():
            if key in steps:
                check_step(steps[key], self.fleets[-1], least_percent)
        reason = self._begin(f"/aws/sagemaker/Endpoints/{EndpointName}", deployment)
        endpoint.last_deployment = deployment

        def end():
            endpoint.endpoint_status, endpoint.failure_reason = "InService", reason
            if not reason:
                self._serve(endpoint, EndpointConfigName, count)

        pending = {"EndpointConfigName": EndpointConfigName, "StartTime": datetime.now(UTC)}
        self._busy(EndpointName, {"EndpointStatus": "Updating", "PendingDeploymentSummary": pending}, end)
        return {"EndpointArn": endpoint.arn}

    def on_update_endpoint_weights_and_capacities(self, EndpointName, DesiredWeightsAndCapacities):
        endpoint, count = self._idle(EndpointName), DesiredWeightsAndCapacities[0]["DesiredInstanceCount"]
        reason = self._begin("")

        def end():
            endpoint.failure_reason = reason
            if not reason:
                self._serve(endpoint, endpoint.endpoint_config_name, count)

        self._busy(EndpointName, {"EndpointStatus": "Updating"}, end)
        return {"EndpointArn": endpoint.arn}

    def on_delete_endpoint(self, EndpointName):
        self._idle(EndpointName)
        refuse(self.on_list_inference_components(EndpointName)["InferenceComponents"], "Delete its components first")
        self._busy(EndpointName, {"EndpointStatus": "Deleting"}, lambda: self.backend.endpoints.pop(EndpointName))

    def on_add_tags(self, ResourceArn, Tags):
        self.backend.delete_tags(ResourceArn, [tag["Key"] for tag in Tags])
        return self._moto()

    def on_list_tags(self, ResourceArn, **_):
        if found := re.search(r":inference-component/(.+)", ResourceArn):
            return {"Tags": self.components[found[1]]["Tags"]}
        return self._moto()

    def _specified(self, endpoint_name, parameters):
        """The one of Specification and Specifications that a call has. The latter must name the pools' types."""
        given = {key: parameters[key] for key in ("Specification", "Specifications") if key in parameters}
        refuse(len(given) != 1, "Give either Specification or Specifications")
        if several := given.get("Specifications"):
            config = self.backend.endpoint_configs[self.backend.endpoints[endpoint_name].endpoint_config_name]
            named = [each.get("InstanceType") for each in several]
            refuse(named != types_of(config.production_variants[0]), "The types must be those of the pools")
        return given

    def on_create_inference_component(self, InferenceComponentName, EndpointName, **rest):
        name = InferenceComponentName
        self._idle(EndpointName)
        refuse(name in self.components, "Cannot create already existing inference component")
        specified = self._specified(EndpointName, rest)
        specification = rest.get("Specification") or rest["Specifications"][0]
        if base := specification.get("BaseInferenceComponentName"):
            refuse(base not in self.components or ("component", base) in self._pending, "The base is not in service")
            refuse("ComputeResourceRequirements" in specification, "An adapter uses its base's resources")
            self._require_archive(specification)
        else:
            self.backend.describe_model(specification["ModelName"])
        reason = self._begin(f"/aws/sagemaker/InferenceComponents/{base or name}")
        self.components[name] = {
            "InferenceComponentName": name,
            "InferenceComponentArn": f"arn:aws:sagemaker:{REGION}:{ACCOUNT}:inference-component/{name}",
            "EndpointName": EndpointName,
            **specified,
            "RuntimeConfig": {} if base else copies(rest["RuntimeConfig"]["CopyCount"]),
            "InferenceComponentStatus": "Failed" if reason else "InService",
            "FailureReason": reason,
            "LastModifiedTime": datetime.now(UTC),
            "Tags": rest.get("Tags", []),
        }
        self._busy(("component", name), {"InferenceComponentStatus": "Creating"}, lambda: None)

    def _require_archive(self, specification):
        bucket, _, key = specification["Container"]["ArtifactUrl"].removeprefix("s3://").partition("/")
        refuse(not s3_backends[ACCOUNT]["aws"].get_object(bucket, key), "The artifact does not exist")

    def _update_adapter(self, name, specification):
        refuse(self.components[name]["InferenceComponentStatus"] == "Failed", "Cannot update failed component")
        self._require_archive(specification)
        reason = self._begin("")
        updated = {} if reason else {"Specification": self.components[name]["Specification"] | specification}
        busy = {"InferenceComponentStatus": "Updating"}
        self._busy(("component", name), busy, lambda: self.components[name].update(updated, FailureReason=reason))

    def _remove(self, name):
        """A base takes its adapters with it."""
        for other, component in list(self.components.items()):
            if name in (other, component.get("Specification", {}).get("BaseInferenceComponentName")):
                del self.components[other]

    def on_describe_inference_component(self, InferenceComponentName):
        busy = self._look(("component", InferenceComponentName))
        refuse(InferenceComponentName not in self.components, "Could not find inference component")
        return self.components[InferenceComponentName] | busy

    def on_list_inference_components(self, EndpointNameEquals):
        found = [each for each in self.components.values() if each["EndpointName"] == EndpointNameEquals]
        return {"InferenceComponents": found}

    def on_update_inference_component(self, InferenceComponentName, DeploymentConfig=None, **rest):
        name = InferenceComponentName
        refuse(("component", name) in self._pending, "Cannot update in-progress inference component")
        if "BaseInferenceComponentName" in self.components[name].get("Specification", {}):
            self._update_adapter(name, rest["Specification"])
            return
        count = rest.get("RuntimeConfig", {}).get(
            "CopyCount", self.components[name]["RuntimeConfig"]["DesiredCopyCount"]
        )
        if DeploymentConfig:
            check_step(DeploymentConfig["RollingUpdatePolicy"]["MaximumBatchSize"], count, 5)
        # With no copy nothing starts, so nothing can fail.
        reason = self._begin(f"/aws/sagemaker/InferenceComponents/{name}", DeploymentConfig) if count else None
        updated = self._specified(self.components[name]["EndpointName"], rest) | {"RuntimeConfig": copies(count)}
        outcome = {"FailureReason": reason} | ({} if reason else updated)
        busy = {"InferenceComponentStatus": "Updating"}
        self._busy(("component", name), busy, lambda: self.components[name].update(outcome))

    def on_update_inference_component_runtime_config(self, InferenceComponentName, DesiredRuntimeConfig):
        name = InferenceComponentName
        specified = self._specified(self.components[name]["EndpointName"], self.components[name])
        self.on_update_inference_component(name, **specified, RuntimeConfig=DesiredRuntimeConfig)

    def on_delete_inference_component(self, InferenceComponentName):
        name = InferenceComponentName
        refuse(("component", name) in self._pending, "Cannot delete in-progress inference component")
        self._busy(("component", name), {"InferenceComponentStatus": "Deleting"}, lambda: self._remove(name))
