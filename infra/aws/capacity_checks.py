"""Checks an endpoint's reservation against the account. A check that the user may not make is noted and skipped."""

from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws import errors
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import capacity
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import Endpoint


def reservation(aws: Aws, spec: Spec, old: Endpoint | None) -> None:
    """Raise if the reservation cannot hold the endpoint. Only one that is a training plan can be described."""
    if not (arn := capacity.reservation_of(spec)):
        return
    *_, region, account, resource = arn.split(":", 5)
    if region != aws.region:
        raise CommandError(f"the reservation is in {region}, and SageMaker needs it in the endpoint's {aws.region}")
    kind, _, name = resource.partition("/")
    if kind != "training-plan" or account != aws.account:
        console.say("The reservation is not checked, since it is no training plan of this account.")
        return
    try:
        plan = aws.find("sagemaker", "describe_training_plan", TrainingPlanName=name)
    except ClientError as error:
        if not errors.is_denied(error):
            raise
        console.say(f"The reservation is not checked: {errors.message(error)}.")
        return
    if not plan:
        raise CommandError(f"there is no training plan {name} in {aws.region}: check --reservation")
    capacity.check_training_plan(plan, spec, old)
