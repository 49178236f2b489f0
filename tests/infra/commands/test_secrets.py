"""Tokens go to Secrets Manager, and never into a model."""

import json

import pytest

from mainstay.infra.commands import checks
from tests.infra.cloud import GPU_IMAGE, REGISTRY, ROLE, TOKEN

pytestmark = pytest.mark.slow

WITH_TOKEN = ("--env", f"HF_TOKEN={TOKEN}", "--no-monitoring")
FIRST, SECOND = "mainstay/chat/variables.1", "mainstay/chat/variables.2"


def readers(cloud, secret):
    (statement,) = json.loads(cloud.secretsmanager.get_resource_policy(SecretId=secret)["ResourcePolicy"])["Statement"]
    assert (statement["Effect"], statement["Action"]) == ("Allow", "secretsmanager:GetSecretValue")
    return statement["Principal"]["AWS"]


def test_a_token_through_updates_a_rollback_and_the_deletion(cloud, monkeypatch):
    check, checked_with = checks.model, []

    def spy(aws, endpoint_id, base, spec, arguments):
        checked_with.append(spec.environment.get("HF_TOKEN"))
        return check(aws, endpoint_id, base, spec, arguments)

    monkeypatch.setattr(checks, "model", spy)
    command = (*cloud.new(), *WITH_TOKEN, "--env", "DB_PASSWORD=first one")
    created = cloud.ok(*command)
    assert [operation for operation, sent in created.calls if TOKEN in str(sent)] == ["CreateSecret"]
    assert readers(cloud, FIRST) == [ROLE]
    assert cloud.ok(*command).calls == []
    cloud.ok("deploy", "chat", "--env", "A=1")
    assert (cloud.secrets(), checked_with) == ([FIRST], [TOKEN] * 3)

    changed = cloud.ok("deploy", "chat", "--env", "DB_PASSWORD=second one")
    assert "Environment.DB_PASSWORD: <hidden> -> <hidden>" in changed.err
    assert "HF_TOKEN" not in changed.err
    assert {"HF_TOKEN": TOKEN, "DB_PASSWORD": "second one"}.items() < cloud.server_environment().items()
    cloud.ok("rollback", "chat")
    assert cloud.server_environment()["DB_PASSWORD"] == "first one"

    cloud.make_role("other", "sagemaker.amazonaws.com")
    cloud.ok("deploy", "chat", "--role", "other")
    assert readers(cloud, FIRST) == [ROLE, ROLE.replace("serving", "other")]
    cloud.ok("deploy", "chat", "--unset", "DB_PASSWORD")
    assert cloud.server_environment().keys() == {"HF_MODEL_ID", "HF_TOKEN", "A"}
    cloud.ok("deploy", "chat", "--unset", "HF_TOKEN")
    assert cloud.environment().keys() == {"HF_MODEL_ID", "A"}
    cloud.secretsmanager.delete_secret(SecretId=SECOND, ForceDeleteWithoutRecovery=True)
    cloud.ok("delete", "chat", "--yes")
    assert cloud.inventory() == set()


def test_a_copy_of_an_endpoint_outlives_it(cloud):
    cloud.ok(*cloud.new(), *WITH_TOKEN)
    cloud.ok("deploy", "copy", "--from-endpoint", "chat", "--model", cloud.folder, "--yes")
    cloud.ok("delete", "chat", "--yes")
    assert cloud.server_environment("copy")["HF_TOKEN"] == TOKEN


@pytest.mark.parametrize("options", [WITH_TOKEN, ("--no-monitoring",)])
def test_a_copy_does_not_repeat_a_token_in_its_model(cloud, options):
    cloud.tgi(scaled=False)
    command = ("deploy", "--from-endpoint", "old", "--image", GPU_IMAGE, "--yes", *options)
    copied = cloud.ok(*command, "chat")
    assert [operation for operation, sent in copied.calls if TOKEN in str(sent)] == ["CreateSecret"]
    assert cloud.server_environment()["HF_TOKEN"] == TOKEN
    cloud.ok(*command, "plain", "--plain-secrets")
    assert "already holds HF_TOKEN, which stays readable" in cloud.ok(*command).err
    assert cloud.environment("plain")["HF_TOKEN"] == cloud.environment("old")["HF_TOKEN"] == TOKEN


def test_a_token_that_is_deployed_stays_until_it_changes(cloud):
    cloud.denied = {"DescribeSecret", "CreateSecret"}
    cloud.ok(*cloud.new(), *WITH_TOKEN, "--plain-secrets")
    assert cloud.ok(*cloud.new(), *WITH_TOKEN).calls == []
    cloud.ok("deploy", "chat", "--env", "A=1")
    assert cloud.environment()["HF_TOKEN"] == TOKEN
    cloud.ok("delete", "chat", "--dry-run")
    cloud.denied = set()
    cloud.ok("deploy", "chat", "--env", "HF_TOKEN=a new token")
    assert ("HF_TOKEN" in cloud.environment(), cloud.server_environment()["HF_TOKEN"]) == (False, "a new token")
    cloud.ok("rollback", "chat")
    assert cloud.environment()["HF_TOKEN"] == TOKEN


def test_what_would_keep_the_container_from_its_secret_stops_the_deploy(cloud):
    def refusal(*command):
        line = cloud.refused(*command)
        assert "--plain-secrets" in line
        return line

    cloud.push("older", "13.0", reads_secrets=False)
    older = ("--image", f"{REGISTRY}:older")
    assert "has no label mainstay.secrets" in refusal(*cloud.new(), *WITH_TOKEN, *older)
    for cloud.denied in ({"DescribeSecret"}, {"CreateSecret"}):
        assert "need secretsmanager:CreateSecret" in refusal(*cloud.new(), *WITH_TOKEN)
    cloud.denied, allowed = set(), cloud.gaps.simulation
    for forbidden, words in [
        ({"EvalDecision": "explicitDeny"}, "a policy's Deny"),
        ({"PermissionsBoundaryDecisionDetail": {"AllowedByPermissionsBoundary": False}}, "its permissions boundary"),
        ({"OrganizationsDecisionDetail": {"AllowedByOrganizations": False}}, "a service control policy"),
    ]:
        cloud.gaps.simulation = allowed | forbidden
        line = refusal(*cloud.new(), *WITH_TOKEN)
        assert f"{ROLE} needs secretsmanager:GetSecretValue" in line
        assert words in line
    cloud.gaps.simulation = allowed
    cloud.tgi(scaled=False, model={"EnableNetworkIsolation": True})
    takeover = ("deploy", "--from-endpoint", "old", "--image", GPU_IMAGE, "--yes")
    assert "network isolation" in refusal(*takeover, "--env", "DB_PASSWORD=x")

    cloud.ok(*cloud.new(), *WITH_TOKEN)
    assert "could not read HF_TOKEN" in refusal("deploy", "chat", *older)
    cloud.ok("deploy", "chat", *older, *WITH_TOKEN, "--plain-secrets")
    assert cloud.environment() == {"HF_MODEL_ID": "/opt/ml/model", "HF_TOKEN": TOKEN}


def test_a_vpc_needs_a_way_to_secrets_manager(cloud):
    ec2 = cloud.ec2
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.0.0.0/24")["Subnet"]["SubnetId"]
    group = ec2.create_security_group(VpcId=vpc, GroupName="serving", Description="serving")["GroupId"]
    table = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
    ec2.associate_route_table(RouteTableId=table, SubnetId=subnet)
    everywhere = {"RouteTableId": table, "DestinationCidrBlock": "0.0.0.0/0"}
    command = (*cloud.new(), *WITH_TOKEN, "--subnets", subnet, "--security-groups", group, "--dry-run")

    ec2.create_route(**everywhere, GatewayId=ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"])
    assert f"{subnet} has no route to a NAT gateway" in cloud.refused(*command)
    ec2.delete_route(**everywhere)
    ec2.create_route(**everywhere, NatGatewayId=ec2.create_nat_gateway(SubnetId=subnet)["NatGateway"]["NatGatewayId"])
    assert "not checked" not in cloud.ok(*command).err
    ec2.delete_route(**everywhere)
    service = "com.amazonaws.us-east-1.secretsmanager"
    ec2.create_vpc_endpoint(VpcId=vpc, ServiceName=service, VpcEndpointType="Interface", PrivateDnsEnabled=True)
    cloud.ok(*command)
    anything = {"IpProtocol": "-1", "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}
    ec2.revoke_security_group_egress(GroupId=group, IpPermissions=[anything])
    assert "no security group lets them out on port 443" in cloud.refused(*command)


def test_a_secret_that_cannot_be_read_is_never_lost_in_silence(cloud):
    cloud.ok(*cloud.new(), *WITH_TOKEN)
    cloud.denied = {"GetSecretValue"}
    cloud.ok("deploy", "chat", "--env", "A=1")
    assert cloud.server_environment()["HF_TOKEN"] == TOKEN
    for change in (("--env", "DB_PASSWORD=x"), ("--unset", "HF_TOKEN")):
        assert "you lack secretsmanager:GetSecretValue" in cloud.refused("deploy", "chat", *change)
    cloud.denied = set()
    cloud.secretsmanager.delete_secret(SecretId=FIRST)
    assert "has been deleted: pass its variables again" in cloud.refused("deploy", "chat", "--env", "A=2")
    cloud.ok("deploy", "chat", *WITH_TOKEN)
    assert cloud.server_environment()["HF_TOKEN"] == TOKEN


def test_a_secret_of_the_users_own_is_used_and_left_alone(cloud):
    arn = cloud.secretsmanager.create_secret(Name="mine", SecretString=json.dumps({"HF_TOKEN": TOKEN}))["ARN"]
    created = cloud.ok(*cloud.new(), "--env", f"MAINSTAY_SECRETS_ARN={arn}", "--no-monitoring")
    assert not {"CreateSecret", "PutResourcePolicy"} & set(created.operations)
    assert cloud.server_environment()["HF_TOKEN"] == TOKEN
    assert "a secret of your own" in cloud.refused("deploy", "chat", "--env", "HF_TOKEN=another")
    cloud.ok("delete", "chat", "--yes")
    assert cloud.inventory() == {"secret mine"}
