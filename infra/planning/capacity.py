"""Where a variant's instances come from: one type, several in order of preference, or a capacity reservation."""

from mainstay.infra.errors import CommandError
from mainstay.infra.planning.spec import POOLS, PROVISION_TIMEOUT, Json, Spec, set_field
from mainstay.infra.planning.state import Endpoint

MAX_POOLS = 5
DEFAULT_PROVISION_SECONDS = 1200
RESERVATION = "CapacityReservationConfig"
_TO_ON_DEMAND = "--reservation '' moves to on-demand instances"


def set_types(spec: Spec, instance_types: list[str]) -> None:
    """Give the variant these types. Several become instance pools, of which SageMaker tries the first one first."""
    if instance_types == spec.instance_types:
        return
    spec.variant.pop("InstanceType", None)
    had_pools = spec.variant.pop(POOLS, None)
    if len(instance_types) == 1:
        spec.variant["InstanceType"] = instance_types[0]
        if had_pools:
            spec.variant.pop(PROVISION_TIMEOUT, None)
        return
    spec.variant[POOLS] = [{"InstanceType": name, "Priority": rank} for rank, name in enumerate(instance_types, 1)]
    spec.variant.setdefault(PROVISION_TIMEOUT, DEFAULT_PROVISION_SECONDS)


def set_reservation(spec: Spec, arn: str | None) -> None:
    """Set the reservation, but leave it alone for None and remove it for an empty ARN."""
    config = arn and {"CapacityReservationPreference": "capacity-reservations-only", "MlReservationArn": arn}
    set_field(spec.variant, RESERVATION, config)


def reservation_of(spec: Spec) -> str | None:
    arn: str | None = spec.variant.get(RESERVATION, {}).get("MlReservationArn")
    return arn


def check(spec: Spec) -> None:
    """Raise unless one image and one AMI can suit all of the types, and the reservation is for a single one."""
    if POOLS not in spec.variant:
        return
    if RESERVATION in spec.variant:
        raise CommandError(
            f"a reservation is for one instance type, and SageMaker uses nothing else with it. {_TO_ON_DEMAND}"
        )
    first, *others = spec.machines
    for other in others:
        if bool(other.gpus) != bool(first.gpus):
            raise CommandError(f"only one of {first.name} and {other.name} has a GPU, and they would share one image")
        if other.architecture != first.architecture:
            raise CommandError(
                f"{first.name} is {first.architecture} and {other.name} is {other.architecture}, and they would share"
                " one image"
            )


def check_training_plan(plan: Json, spec: Spec, old: Endpoint | None) -> None:
    """Raise unless the described training plan, which is the reservation of `spec`, can hold the endpoint."""
    subject = f"the reservation {plan['TrainingPlanName']}"
    if plan["Status"] != "Active":
        raise CommandError(f"{subject} is {plan['Status']}, and an endpoint needs an active one. {_TO_ON_DEMAND}")
    if "endpoint" not in (targets := plan.get("TargetResources", ["endpoint"])):
        raise CommandError(f"{subject} is for {', '.join(targets)}, and not for endpoints")
    reserved_types = sorted({block["InstanceType"] for block in plan.get("ReservedCapacitySummaries", [])})
    if reserved_types and spec.instance_types[0] not in reserved_types:
        raise CommandError(
            f"{subject} is for {', '.join(reserved_types)}, and not {spec.instance_types[0]}. {_TO_ON_DEMAND}"
        )
    most = spec.scaling.most if spec.scaling else spec.count
    if most > (total := plan.get("TotalInstanceCount", most)):
        raise CommandError(f"{subject} has {total} instances, and the endpoint could have {most}")
    moves_in = not old or reservation_of(old.spec) != reservation_of(spec)
    starting = max(spec.count, 1)
    if moves_in and starting > (free := plan.get("AvailableInstanceCount", starting)):
        raise CommandError(f"{subject} has {free} free instances, and the endpoint starts with {starting}")


def reservation_notes(old: Endpoint, spec: Spec, extra_instances: int) -> tuple[str, ...]:
    """Return a warning if an update starts more instances beside the old ones than its reservation has free."""
    variant: Json = next(iter(old.description.get("ProductionVariants", [])), {})
    free = variant.get(RESERVATION, {}).get("AvailableInstanceCount", extra_instances)
    if reservation_of(spec) != reservation_of(old.spec) or free >= extra_instances:
        return ()
    return (
        f"This update starts {extra_instances} beside the old instances, and the reservation has {free} free. If"
        " SageMaker finds no room, the old release stays. --rolling-percent or a lower count needs less.",
    )
