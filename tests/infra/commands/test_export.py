"""`mainstay deploy --export`: the template passes cfn-lint, and holds what `deploy` itself would send."""

import json

import pytest
from cfnlint.api import lint

from tests.infra.cloud import CPU_IMAGE, GPU_IMAGE, ROLE, TOKEN, TOPIC
from tests.infra.gaps import ACCOUNT

pytestmark = pytest.mark.slow

KINDS = {
    "fixed": ("--instances", "4", "--canary-percent", "25", "--tag", "team=search", "--alarm-topic", TOPIC),
    "autoscaled": ("--max-instances", "3", "--no-monitoring"),
    "scale-to-zero": ("--scale-to-zero", "--max-instances", "2"),
    "async": ("--async", "--max-instances", "2", "--async-error-topic", TOPIC, "--async-kms-key", "alias/results"),
    "pools": ("--instance-type", "g6.xlarge,g5.xlarge", "--instances", "4", "--rolling-percent", "25"),
    "pools-to-zero": ("--instance-type", "g6.xlarge,g5.12xlarge", "--scale-to-zero", "--no-monitoring"),
    "reserved": ("--reservation", f"arn:aws:sagemaker:us-east-1:{ACCOUNT}:training-plan/plan", "--no-monitoring"),
}
CALLS = {
    "AWS::SageMaker::Model": "CreateModel",
    "AWS::SageMaker::EndpointConfig": "CreateEndpointConfig",
    "AWS::SageMaker::Endpoint": "CreateEndpoint",
    "AWS::SageMaker::InferenceComponent": "CreateInferenceComponent",
    "AWS::ApplicationAutoScaling::ScalableTarget": "RegisterScalableTarget",
    "AWS::ApplicationAutoScaling::ScalingPolicy": "PutScalingPolicy",
    "AWS::CloudWatch::Alarm": "PutMetricAlarm",
    "AWS::CloudWatch::Dashboard": "PutDashboard",
}
UPLOADS = {"CreateBucket", "PutObject"}


def exported(cloud, *argv):
    result = cloud.ok(*argv, "--export", "-")
    assert set(result.operations) <= UPLOADS
    # W1011 would have a parameter's value come from another secret.
    assert [str(match) for match in lint(result.out, regions=["us-east-1"]) if match.rule.id != "W1011"] == []
    return result


def properties(template, logical_id):
    return template["Resources"][logical_id]["Properties"]


def agrees(in_template, sent):
    """A reference stands for any name or ARN."""
    if isinstance(in_template, dict) and {"Ref", "Fn::GetAtt"} & in_template.keys():
        return isinstance(sent, str)
    if isinstance(in_template, dict):
        return in_template.keys() == sent.keys() and all(agrees(value, sent[key]) for key, value in in_template.items())
    if isinstance(in_template, list):
        return len(in_template) == len(sent) and all(map(agrees, in_template, sent))
    return in_template == sent


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_it_has_a_resource_for_each_thing_that_deploy_creates(cloud, options):
    cloud.reserve()
    template = exported(cloud, *cloud.new(), *options).json
    assert "mainstay:" not in json.dumps(template).replace("mainstay:gpu", "")
    calls = [call for call in cloud.ok(*cloud.new(), *options).calls if call[0] != "DeleteTags"]
    resources = [each for name, each in template["Resources"].items() if not name.startswith("Rollback")]
    assert [CALLS[resource["Type"]] for resource in resources] == [operation for operation, _ in calls]
    for resource, (operation, sent) in zip(resources, calls, strict=True):
        ours = dict(resource["Properties"])
        if operation == "PutDashboard":
            assert json.loads(ours["DashboardBody"])["widgets"][1:] == json.loads(sent["DashboardBody"])["widgets"][1:]
            continue
        for key in ("Tags", "DeploymentConfig", "RetainAllVariantProperties", "ScalingTargetId"):
            ours.pop(key, None)
        named_by_the_stack = {"ModelName", "EndpointConfigName", "ServiceNamespace", "ResourceId", "ScalableDimension"}
        assert sent.keys() - ours.keys() <= {"Tags", *named_by_the_stack}
        assert agrees(ours, {key: sent[key] for key in ours}), operation


def test_the_stacks_updates_are_guarded_as_those_of_deploy(cloud):
    template = exported(cloud, *cloud.new(), *KINDS["fixed"]).json
    cloud.ok(*cloud.new(), *KINDS["fixed"])
    update = cloud.ok("deploy", "chat", "--env", "A=1").sent("UpdateEndpoint")
    assert agrees(properties(template, "Endpoint")["DeploymentConfig"], update["DeploymentConfig"])
    dimensions = properties(template, "Rollback5xxAlarm")["Metrics"][0]["MetricStat"]["Metric"]["Dimensions"]
    assert dimensions[0]["Value"] == properties(template, "Endpoint")["EndpointConfigName"]
    assert properties(template, "Endpoint")["Tags"] == [{"Key": "team", "Value": "search"}]


def test_a_stacks_updates_roll_too(cloud):
    options = (*KINDS["pools"], "--no-monitoring")
    template = exported(cloud, *cloud.new(), *options).json
    cloud.ok(*cloud.new(), *options)
    update = cloud.ok("deploy", "chat", "--env", "A=1").sent("UpdateEndpoint")
    assert "RollingUpdatePolicy" in update["DeploymentConfig"]
    assert agrees(properties(template, "Endpoint")["DeploymentConfig"], update["DeploymentConfig"])


def test_a_secret_is_a_parameter(cloud, tmp_path):
    serverless = ("deploy", "small", "--image", CPU_IMAGE, "--model", cloud.folder, "--role", "serving", "--serverless")
    result = exported(cloud, *serverless, "--env", f"HF_TOKEN={TOKEN}")
    template = result.json
    assert (TOKEN in result.out, "parameter HfTokenValue" in result.err, cloud.secrets()) == (False, True, [])
    assert template["Parameters"]["HfTokenValue"]["NoEcho"] is True
    assert properties(template, "Secret")["SecretString"] == {"Fn::Sub": '{"HF_TOKEN": "${HfTokenValue}"}'}
    assert properties(template, "SecretPolicy")["ResourcePolicy"]["Statement"][0]["Principal"] == {"AWS": [ROLE]}
    container = properties(template, "Model")["PrimaryContainer"]
    assert container["Environment"]["MAINSTAY_SECRETS_ARN"] == {"Ref": "Secret"}
    assert cloud.objects() == [container["ModelDataUrl"]]

    again = cloud.ok(*serverless, "--env", f"HF_TOKEN={TOKEN}", "--export", tmp_path / "my stack.json")
    assert (json.loads((tmp_path / "my stack.json").read_text()), again.calls) == (template, [])
    assert "in a folder that exists" in cloud.refused(*serverless, "--export", tmp_path / "no/such.json")


def test_a_stack_on_tgi_gets_its_next_template(cloud):
    cloud.tgi("old", model={"VpcConfig": {"Subnets": ["subnet-0123abcd"], "SecurityGroupIds": ["sg-0123abcd"]}})
    result = exported(cloud, "deploy", "--from-endpoint", "old", "--image", GPU_IMAGE)
    assert (result.calls, TOKEN in result.out, "would undo" in result.err) == ([], False, False)
    environment = properties(result.json, "Model")["PrimaryContainer"]["Environment"]
    assert (environment["HF_TOKEN"], environment["MAX_INPUT_LENGTH"]) == ({"Ref": "HfTokenValue"}, "2047")
    assert properties(result.json, "ScalableTarget")["ScheduledActions"][0]["StartTime"].startswith("2026-01-01T00:00")
    assert "BusyPolicy" in result.json["Resources"]
    assert "BusyPolicy" not in cloud.ok(*cloud.new("old"), "--export", "-").json["Resources"]


def test_it_says_what_the_stack_would_lack(cloud):
    options = ("--async", "--max-instances", "4", "--rolling-percent", "25", "--no-monitoring")
    cloud.ok(*cloud.new(), *options, "--env", f"HF_TOKEN={TOKEN}")
    export = ("deploy", "chat", "--export", "-")
    said = cloud.ok(*export).err
    for words in ("also removes the upload", "The rolling policy needs two instances", "at zero nothing tries"):
        assert words in said
    kept = cloud.ok(*export, "--min-instances", "2")
    assert "RollingUpdatePolicy" in properties(kept.json, "Endpoint")["DeploymentConfig"]
    assert ("needs two instances" in kept.err, "at zero" in kept.err) == (False, False)
    cloud.denied = {"GetSecretValue"}
    assert "the template would lack its variables" in cloud.refused(*export)
