"""Refuses a release whose containers could not read their secret: an old image, a denied role or no network route."""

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
    """Raise if the containers could not read the secret. Without `aws`, only what `spec` itself shows is checked."""
    obstacle = None
    if spec.model.get("EnableNetworkIsolation"):
        obstacle = "the model has network isolation, so its containers can call no AWS service"
    elif aws:
        obstacle = _image_obstacle(aws, spec) or _role_obstacle(aws, spec, arn) or _network_obstacle(aws, spec)
    if obstacle:
        what = ", ".join(sorted(spec.secrets)) or "the secret variables"
        raise CommandError(f"the containers could not read {what} from Secrets Manager: {obstacle}. {secrets.OPT_OUT}")


def _image_obstacle(aws: Aws, spec: Spec) -> str | None:
    labels = preflight.labels(aws, spec.container["Image"])
    if labels is None:
        console.say(f"The image's label {secrets.IMAGE_LABEL} could not be read, so it is taken to read secrets.")
    elif secrets.IMAGE_LABEL not in labels:
        return f"the image has no label {secrets.IMAGE_LABEL}, so build one from this version and pass it as --image"
    return None


def _role_obstacle(aws: Aws, spec: Spec, arn: str) -> str | None:
    """Return what forbids the role to read it. The secret's own policy is the grant, so only what overrules counts."""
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


def _network_obstacle(aws: Aws, spec: Spec) -> str | None:
    vpc = spec.model.get("VpcConfig")
    if not vpc:
        return None
    service = f"com.amazonaws.{aws.region}.secretsmanager"
    try:
        vpc_id = aws.paginate("ec2", "describe_subnets", "Subnets", SubnetIds=vpc["Subnets"])[0]["VpcId"]
        in_vpc = [{"Name": "vpc-id", "Values": [vpc_id]}]
        endpoints = aws.paginate("ec2", "describe_vpc_endpoints", "VpcEndpoints", Filters=in_vpc)
        tables = aws.paginate("ec2", "describe_route_tables", "RouteTables", Filters=in_vpc)
        groups = aws.paginate("ec2", "describe_security_groups", "SecurityGroups", GroupIds=vpc["SecurityGroupIds"])
    except ClientError as error:
        console.say(f"Whether the VPC reaches Secrets Manager is not checked: {errors.message(error)}.")
        return None
    if not any(_allows_https(rule) for group in groups for rule in group["IpPermissionsEgress"]):
        return f"no security group lets them out on port {_HTTPS}"
    if any(endpoint["ServiceName"].endswith(service) and endpoint.get("PrivateDnsEnabled") for endpoint in endpoints):
        return None
    for subnet in vpc["Subnets"]:
        if not any(map(_leads_out, _routes(subnet, tables))):
            return f"{subnet} has no route to a NAT gateway, and {vpc_id} no endpoint for {service} with private DNS"
    return None


def _allows_https(rule: Json) -> bool:
    protocol: str = rule["IpProtocol"]
    return protocol == "-1" or (protocol == "tcp" and _HTTPS in range(rule["FromPort"], rule["ToPort"] + 1))


def _routes(subnet: str, tables: list[Json]) -> list[Json]:
    associated = [table for table in tables if any(entry.get("SubnetId") == subnet for entry in table["Associations"])]
    main = [table for table in tables if any(entry.get("Main") for entry in table["Associations"])]
    return [route for table in associated or main for route in table["Routes"] if route.get("State") != "blackhole"]


def _leads_out(route: Json) -> bool:
    by_vpn_or_firewall = route.get("GatewayId", "").startswith(("vgw-", "vpce-")) and "DestinationCidrBlock" in route
    return by_vpn_or_firewall or any(key in route for key in (*_WAYS_OUT, *_OTHER_NETWORKS))
