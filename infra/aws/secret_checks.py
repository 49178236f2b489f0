"""Refuses a release whose containers could not read their secret, for want of the code, the right or a route."""

from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws import errors, preflight
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import secrets
from mainstay.infra.planning.spec import Json, Spec

_HTTPS = 443
# A container has no public address, so an internet gateway is no way out for it.
_WAYS_OUT = ("NatGatewayId", "NetworkInterfaceId", "InstanceId")
# Where these lead cannot be seen from here, and it is often to endpoints that several VPCs share.
_OTHER_NETWORKS = ("TransitGatewayId", "VpcPeeringConnectionId", "CoreNetworkArn")


def check(aws: Aws | None, spec: Spec, arn: str) -> None:
    """Without `aws`, only what `spec` itself shows is checked."""
    obstacle = None
    if spec.model.get("EnableNetworkIsolation"):
        obstacle = "the model has network isolation, so its containers can call no AWS service"
    elif aws:
        obstacle = _image(aws, spec) or _role(aws, spec, arn) or _network(aws, spec)
    if obstacle:
        what = ", ".join(sorted(spec.secrets)) or "the secret variables"
        raise CommandError(f"the containers could not read {what} from Secrets Manager: {obstacle}. {secrets.OPT_OUT}")


def _image(aws: Aws, spec: Spec) -> str | None:
    labels = preflight.labels(aws, spec.container["Image"])
    if labels is None:
        console.say(f"The image's label {secrets.IMAGE_LABEL} could not be read, so it is taken to read secrets.")
    elif secrets.IMAGE_LABEL not in labels:
        return f"the image has no label {secrets.IMAGE_LABEL}, so build one from this version and pass it as --image"
    return None


def _role(aws: Aws, spec: Spec, arn: str) -> str | None:
    """The secret's own policy is the grant, so only what overrules a grant counts."""
    role = spec.model["ExecutionRoleArn"]
    region = {"ContextKeyName": "aws:RequestedRegion", "ContextKeyValues": [aws.region], "ContextKeyType": "string"}
    query = {"PolicySourceArn": role, "ActionNames": [secrets.READ], "ContextEntries": [region]}
    try:
        reply = aws.call("iam", "simulate_principal_policy", **query, ResourceArns=[f"{arn}-AbCdEf"])
    except ClientError as error:
        console.say(f"Whether a policy forbids the role to read secrets is not checked: {errors.code(error)}.")
        return None
    (result,) = reply["EvaluationResults"]
    if result.get("MissingContextValues"):
        console.say("Whether a policy forbids the role to read secrets is not checked: that depends on its conditions.")
        return None
    if result["EvalDecision"] == "explicitDeny":
        forbidder = "a policy's Deny"
    elif result.get("PermissionsBoundaryDecisionDetail", {}).get("AllowedByPermissionsBoundary") is False:
        forbidder = "its permissions boundary"
    elif result.get("OrganizationsDecisionDetail", {}).get("AllowedByOrganizations") is False:
        forbidder = "a service control policy"
    else:
        return None
    return f"{role} needs {secrets.READ} on {arn}-*, which {forbidder} forbids"


def _network(aws: Aws, spec: Spec) -> str | None:
    vpc = spec.model.get("VpcConfig")
    if not vpc:
        return None
    service = f"com.amazonaws.{aws.region}.secretsmanager"
    try:
        vpc_id = aws.every("ec2", "describe_subnets", "Subnets", SubnetIds=vpc["Subnets"])[0]["VpcId"]
        inside = [{"Name": "vpc-id", "Values": [vpc_id]}]
        endpoints = aws.every("ec2", "describe_vpc_endpoints", "VpcEndpoints", Filters=inside)
        tables = aws.every("ec2", "describe_route_tables", "RouteTables", Filters=inside)
        groups = aws.every("ec2", "describe_security_groups", "SecurityGroups", GroupIds=vpc["SecurityGroupIds"])
    except ClientError as error:
        console.say(f"Whether the VPC reaches Secrets Manager is not checked: {errors.message(error)}.")
        return None
    if not any(_allows_https(rule) for group in groups for rule in group["IpPermissionsEgress"]):
        return f"no security group lets them out on port {_HTTPS}"
    if any(each["ServiceName"].endswith(service) and each.get("PrivateDnsEnabled") for each in endpoints):
        return None
    for subnet in vpc["Subnets"]:
        if not any(map(_leads_out, _routes(subnet, tables))):
            return f"{subnet} has no route to a NAT gateway, and {vpc_id} no endpoint for {service} with private DNS"
    return None


def _allows_https(rule: Json) -> bool:
    protocol: str = rule["IpProtocol"]
    return protocol == "-1" or (protocol == "tcp" and _HTTPS in range(rule["FromPort"], rule["ToPort"] + 1))


def _routes(subnet: str, tables: list[Json]) -> list[Json]:
    own = [table for table in tables if any(each.get("SubnetId") == subnet for each in table["Associations"])]
    main = [table for table in tables if any(each.get("Main") for each in table["Associations"])]
    return [route for table in own or main for route in table["Routes"] if route.get("State") != "blackhole"]


def _leads_out(route: Json) -> bool:
    by_vpn_or_firewall = route.get("GatewayId", "").startswith(("vgw-", "vpce-")) and "DestinationCidrBlock" in route
    return by_vpn_or_firewall or any(key in route for key in (*_WAYS_OUT, *_OTHER_NETWORKS))
