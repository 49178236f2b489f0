"""What moto never does: refuse, deny, or stop in a state that only a bad day brings. botocore's Stubber plays AWS."""

import os
import subprocess
from datetime import UTC, datetime

import pytest
from botocore.stub import Stubber

from bench.server import MAINSTAY
from mainstay.infra import console
from mainstay.infra.aws import container_log, execute, preflight, waiting
from mainstay.infra.aws.errors import explained
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import autoscaling
from mainstay.infra.planning.sizing import Image
from mainstay.infra.planning.steps import Plan, Upload, Wait, call
from tests.infra.cloud import GPU_IMAGE, ROLE, TOKEN

UPDATE = call("sagemaker", "update_endpoint", EndpointName="chat", EndpointConfigName="new")


@pytest.fixture(scope="module")
def aws():
    return Aws(None, None)


@pytest.fixture
def stub(aws, monkeypatch):
    monkeypatch.setattr(waiting, "POLL_SECONDS", 0)
    stubbers = []

    def make(service):
        stubbers.append(Stubber(aws.client(service)))
        stubbers[-1].activate()
        return stubbers[-1]

    yield make
    for stubber in stubbers:
        stubber.deactivate()
        stubber.assert_no_pending_responses()


def described(status, config, **more):
    now, arn = datetime.now(UTC), "arn:aws:sagemaker:us-east-1:123456789012:endpoint/chat"
    fixed = {"EndpointName": "chat", "EndpointArn": arn, "CreationTime": now, "LastModifiedTime": now}
    return fixed | {"EndpointStatus": status, "EndpointConfigName": config} | more


def failure(aws, *steps):
    with pytest.raises(CommandError) as caught, explained():
        execute.roll_out(aws, Plan("new", list(steps)))
    return caught.value


@pytest.mark.parametrize(
    ("code", "message", "advice"),
    [
        (
            "ResourceLimitExceeded",
            "The limit 'ml.g5.xlarge for endpoint usage' is 0.",
            "is 0. Ask for more under Service",
        ),
        ("AccessDeniedException", "Not authorized to\nperform: iam:PassRole", "iam:PassRole. The permissions"),
        ("ExpiredTokenException", "Expired", "`aws sso login`"),
        ("ValidationException", "Could not assume role x.", "Check --role"),
    ],
)
def test_a_refusal_is_one_line_that_says_what_to_do(aws, stub, code, message, advice):
    stub("sagemaker").add_client_error("update_endpoint", code, message, expected_params=UPDATE.parameters)
    assert advice in str(failure(aws, UPDATE))


@pytest.mark.parametrize(("code", "advice"), [("AccessDenied", "docs/deploy.md"), ("ExpiredToken", "sign in")])
def test_a_refused_upload_says_what_to_do(aws, stub, tmp_path, code, advice):
    (tmp_path / "config.json").write_text("{}")
    stub("s3").add_client_error("put_object", code, "Refused")
    assert advice in str(failure(aws, Upload({"config.json": tmp_path / "config.json"}, "bucket", "key", {})))


def test_a_secret_that_aws_quotes_is_not_printed(capsys):
    console.hide({"HF_TOKEN": TOKEN, "MAX_TOTAL_TOKENS": "12345678"})
    console.say(f"Value '{{HF_TOKEN={TOKEN}, MAX_TOTAL_TOKENS=12345678}}' failed")
    assert capsys.readouterr().err == "Value '{HF_TOKEN=<hidden>, MAX_TOTAL_TOKENS=12345678}' failed\n"


def test_a_stale_description_is_not_taken_for_a_rollback(aws, stub, capsys):
    sagemaker = stub("sagemaker")
    variant = {"VariantName": "v", "VariantStatus": [{"Status": "Baking"}]}
    pending = {"PendingDeploymentSummary": {"EndpointConfigName": "new", "ProductionVariants": [variant]}}
    for each in (described("InService", "old"), described("Updating", "old", **pending), described("InService", "new")):
        sagemaker.add_response("describe_endpoint", each, {"EndpointName": "chat"})
    execute.run(aws, [Wait("endpoint", "chat", "new")])
    assert capsys.readouterr().err == "  the endpoint is Updating (Baking) (0 min)\n"


@pytest.mark.parametrize("status", ["UpdateRollbackFailed", "OutOfService"])
def test_a_wait_ends_where_botocores_waiter_would_go_on(aws, stub, status):
    sagemaker = stub("sagemaker")
    for each in (described("RollingBack", "old"), described(status, "old", FailureReason="No capacity.")):
        sagemaker.add_response("describe_endpoint", each)
    stub("logs").add_client_error("describe_log_streams", "AccessDeniedException", "Not allowed")
    error = failure(aws, Wait("endpoint", "chat", "new"))
    assert str(error) == f"the endpoint chat is {status}: No capacity."
    assert error.log == ["(they could not be read: Not allowed)"]


def test_a_new_containers_last_lines_are_found_behind_other_streams_and_short_pages(aws, stub):
    logs = stub("logs")
    old, new = {"logStreamName": "v/old", "creationTime": 1}, {"logStreamName": "v/new", "creationTime": 5000}
    logs.add_response("describe_log_streams", {"logStreams": [old] * 50, "nextToken": "more"})
    logs.add_response("describe_log_streams", {"logStreams": [new]})
    query = {"logGroupName": "g", "logStreamName": "v/new", "limit": 20, "startFromHead": False}
    for sent, lines, token in [("", [], "a"), ("a", ["three"], "b"), ("b", ["one", "two"], "c"), ("c", [], "c")]:
        page = {"events": [{"timestamp": 5000, "message": line} for line in lines], "nextBackwardToken": token}
        logs.add_response("get_log_events", page, query | ({"nextToken": sent} if sent else {}))
    assert [line.split()[-1] for line in container_log.last_lines(aws, "g", since=2)] == ["one", "two", "three"]


def test_a_call_is_repeated_until_aws_sees_what_the_last_one_made(aws, stub, capsys):
    sagemaker = stub("sagemaker")
    scaling_service = stub("application-autoscaling")
    sagemaker.add_client_error("create_endpoint", "ValidationException", 'Could not find endpoint configuration "new".')
    sagemaker.add_response("create_endpoint", {"EndpointArn": described("", "")["EndpointArn"]}, UPDATE.parameters)
    scaling_service.add_client_error("put_scaling_policy", "ObjectNotFoundException", "No scalable target registered")
    scaling_service.add_response("put_scaling_policy", {"PolicyARN": "arn"})
    policy = call(
        "application-autoscaling", "put_scaling_policy", PolicyName="p", **autoscaling.target("c", "instances", "v")
    )
    execute.run(aws, [UPDATE._replace(operation="create_endpoint"), policy])
    assert capsys.readouterr().err.count("trying again") == 2


def test_what_aws_never_comes_to_see_is_reported(aws, stub):
    sagemaker = stub("sagemaker")
    for _ in range(1 + execute.RETRIES):
        sagemaker.add_client_error("update_endpoint", "ValidationException", "Could not find endpoint configuration.")
    assert str(failure(aws, UPDATE)) == "UpdateEndpoint failed: Could not find endpoint configuration"


def test_a_component_in_service_with_no_copy_has_proved_nothing(aws, stub):
    stub("logs").add_client_error("describe_log_streams", "ResourceNotFoundException", "No such group")
    found = {"InferenceComponentStatus": "InService", "Specification": {"ModelName": "new"}}
    with pytest.raises(CommandError, match="started no copy of new"):
        waiting.check_outcome(
            aws, Wait("component", "chat", "new", 1), found | {"RuntimeConfig": {"CurrentCopyCount": 0}}, 0
        )


def test_a_deletion_that_fails_is_not_called_done(aws, stub):
    sagemaker = stub("sagemaker")
    for each in (described("Deleting", "old"), described("Failed", "old", FailureReason="The role is gone.")):
        sagemaker.add_response("describe_endpoint", each)
    assert (
        str(failure(aws, Wait("endpoint", "chat", None))) == "the endpoint chat could not be deleted: The role is gone."
    )


def test_checks_that_the_user_may_not_make_are_passed_over_aloud(aws, stub, capsys):
    stub("iam").add_client_error("get_role", "AccessDenied", "Not allowed")
    stub("ecr").add_client_error("batch_get_image", "AccessDeniedException", "Not allowed")
    assert preflight.role(aws, aws.endpoint_id("chat", "123456789012"), ROLE) == ROLE
    assert preflight.image(aws, GPU_IMAGE) == Image(GPU_IMAGE)
    assert capsys.readouterr().err.count("is not checked") == 2


@pytest.mark.parametrize(
    ("without", "options", "advice"),
    [
        (("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), (), "no AWS credentials were found: sign in"),
        (("AWS_DEFAULT_REGION",), (), "no AWS region is set: pass --region"),
        ((), ("--profile", "typo"), "`aws configure list-profiles`"),
    ],
)
def test_the_real_command_says_what_is_missing(without, options, advice):
    environment = {name: value for name, value in os.environ.items() if name not in without}
    result = subprocess.run([*MAINSTAY, "status", "chat", *options], env=environment, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert advice in line
