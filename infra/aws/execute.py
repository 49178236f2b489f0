"""Carries out a plan, or prints it."""

import time
from collections.abc import Sequence

from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws import container_log, errors, observe, uploads, waiting
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import autoscaling, steps, updates
from mainstay.infra.planning.spec import Json
from mainstay.infra.planning.state import copies_of
from mainstay.infra.planning.steps import NEW_ENDPOINT_ARN, WAKE_POLICY_ARN, Bake, Call, Plan, Step, Upload, Wait

# Log streams are stamped by AWS's clock, and the start of a rollout by this machine's.
CLOCK_SLACK_SECONDS = 60
# These name a config, a scalable target or a secret that the call before made, and that AWS may not see yet.
_FOLLOW_A_WRITE = (
    "create_endpoint",
    "update_endpoint",
    "put_scaling_policy",
    "put_scheduled_action",
    "put_resource_policy",
)
RETRIES = 3


def print_steps(plan: Sequence[Step]) -> None:
    for step in plan:
        console.show(steps.as_text(step))


def run(aws: Aws, plan: Sequence[Step]) -> None:
    since = time.time() - CLOCK_SLACK_SECONDS
    arns: dict[str, str] = {}
    for step in plan:
        if isinstance(step, Wait):
            waiting.wait(aws, step, since)
        elif isinstance(step, Bake):
            _bake(aws, step, since)
        elif isinstance(step, Upload):
            uploads.send(aws, step)
        else:
            step = _for_current_copies(aws, step) if updates.depends_on_copies(step) else _with_arns(step, arns)
            console.say(steps.summary(step))
            reply = _send(aws, step)
            if step.operation == "create_endpoint":
                arns[NEW_ENDPOINT_ARN] = reply["EndpointArn"]
            if step.operation == "put_scaling_policy" and step.parameters["PolicyName"] == autoscaling.WAKE:
                arns[WAKE_POLICY_ARN] = reply["PolicyARN"]


def _for_current_copies(aws: Aws, step: Call) -> Call:
    """Return a component's update for the copies that it has now. Scaling goes on during the steps before it."""
    name = step.parameters["InferenceComponentName"]
    component = waiting.until_settled(lambda: observe.describe_component(aws, name), "the component")
    return updates.for_copies(step, copies_of(component)) if component else step


def _bake(aws: Aws, step: Bake, since: float) -> None:
    if alarm := waiting.for_alarm(aws, step):
        console.say(f"  {alarm} fired")
        log = container_log.last_lines(aws, container_log.group(step.name, component=True), since)
        run(aws, step.undo)
        raise CommandError(
            f"the component {step.name} was rolled back, and still serves {step.previous}: {alarm} fired", log
        )


def _send(aws: Aws, step: Call) -> Json:
    """Make the call, and retry while AWS does not see an earlier write. botocore does not retry that refusal."""
    for _ in range(RETRIES if step.operation in _FOLLOW_A_WRITE else 0):
        try:
            return aws.call(step.service, step.operation, **step.parameters)
        except ClientError as error:
            if not (errors.is_missing(error) or errors.code(error) == "ObjectNotFoundException"):
                raise
            console.say(f"  {errors.message(error)}; trying again")
        time.sleep(waiting.POLL_SECONDS)
    return aws.call(step.service, step.operation, **step.parameters)


def _with_arns(step: Call, arns: dict[str, str]) -> Call:
    """Replace the placeholders with the ARNs that earlier calls returned."""
    parameters = dict(step.parameters)
    if parameters.get("ResourceArn") == NEW_ENDPOINT_ARN:
        parameters["ResourceArn"] = arns[NEW_ENDPOINT_ARN]
    if parameters.get("AlarmActions") == [WAKE_POLICY_ARN]:
        parameters["AlarmActions"] = [arns[WAKE_POLICY_ARN]]
    return step._replace(parameters=parameters)


def roll_out(aws: Aws, plan: Plan) -> None:
    """Run the plan's steps, and restore the autoscaling if one fails."""
    try:
        run(aws, plan.steps)
    except (CommandError, ClientError):
        _recover(aws, plan)
        raise


def check_earlier_rollout(aws: Aws, plan: Plan, earlier: waiting.EarlierRollout) -> None:
    """Report the failure of the rollout that an interrupted run began, as that run would have."""
    try:
        waiting.check_outcome(aws, earlier.step, earlier.description, earlier.began)
    except CommandError:
        _recover(aws, plan)
        raise


def _recover(aws: Aws, plan: Plan) -> None:
    try:
        run(aws, plan.recovery)
    except ClientError as error:  # the first failure is the one to report
        console.say(f"Scaling could not be put back ({errors.explain(error)}). The next deploy or rollback does that.")
