"""`mainstay batch` against moto, with a stand-in for transform jobs."""

import json

import pytest

from mainstay.infra.aws import uploads
from mainstay.infra.batch.job_run import JobRun
from mainstay.infra.batch.outputs import S3Object
from mainstay.infra.planning import secrets, transform, variables
from tests.infra.batch.jobs import Jobs, answer
from tests.infra.cloud import BUCKET, CPU_IMAGE, GPU_IMAGE, TOKEN

pytestmark = pytest.mark.slow

RECORDS = [b"{broken" if number == 4 else b'{"inputs": "record %d"}' % number for number in range(7)]
EXPECTED = [answer(record) for record in RECORDS]


@pytest.fixture
def jobs(cloud, monkeypatch):
    monkeypatch.setattr(transform, "PART_RECORDS", 3)
    return Jobs(monkeypatch)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def command(cloud, tmp_path, out):
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(RECORDS))
    return ("batch", tmp_path / "in.jsonl", out, *cloud.new()[2:])


def decoded(data):
    return [json.loads(line) for line in data.splitlines()]


def each_once(jobs):
    return sorted(jobs.answered) == sorted(record + b"\n" for record in RECORDS)


def test_a_job_does_what_the_dry_run_says_and_leaves_only_the_output(cloud, jobs, command, out):
    jobs.line_end = b"\n\n"
    cloud.gaps.simulation = {"EvalDecision": "allowed"}
    command = (*command, "--env", f"HF_TOKEN={TOKEN}", "--tag", "team=search", "--instances", "2")
    planned = cloud.ok(*command, "--dry-run", "--json")
    assert (planned.calls, out.exists()) == ([], False)
    result = cloud.ok(*command)

    assert decoded(out.read_bytes()) == EXPECTED
    assert result.out == f"{out} is complete. Lines: 7. Error lines: 1 (the first is line 5).\n"
    job = result.sent("CreateTransformJob")
    assert planned.json["steps"][-1]["parameters"] == job
    assert len(planned.json["steps"]) == result.operations.index("CreateTransformJob") + 1
    assert job["TransformResources"] == {
        "InstanceType": "ml.g5.xlarge",
        "InstanceCount": 2,
        "TransformAmiVersion": "al2-ami-sagemaker-batch-gpu-580",
    }
    assert (job["MaxConcurrentTransforms"], job["MaxPayloadInMB"]) == (100, 1)
    assert {"Key": "team", "Value": "search"} in job["Tags"]
    assert result.sent("CreateModel")["PrimaryContainer"]["ModelDataUrl"].endswith("/model.tar.gz")
    assert TOKEN not in f"{planned.out}{result.err}{result.sent('CreateModel')}"
    assert cloud.inventory() == set()
    assert "do not allow" not in result.err

    assert cloud.ok(*command).calls == []
    assert "another model" in cloud.refused(*command, "--env", "DTYPE=float16")
    out.write_bytes(out.read_bytes()[:-40])
    jobs.answered.clear()
    cloud.ok(*command)
    assert (decoded(out.read_bytes()), len(jobs.answered)) == (EXPECTED, 2)


def then_ctrl_c(function):
    def interrupted(*arguments):
        function(*arguments)
        raise KeyboardInterrupt

    return interrupted


def test_ctrl_c_after_every_change_loses_and_repeats_no_record(cloud, jobs, command, monkeypatch):
    monkeypatch.setattr(uploads, "send", then_ctrl_c(uploads.send))  # `stop_after` cannot reach an upload's thread
    monkeypatch.setattr(S3Object, "extend", then_ctrl_c(S3Object.extend))
    cloud.s3.create_bucket(Bucket="data")
    command = (*command[:2], "s3://data/out", *command[3:], "--env", f"HF_TOKEN={TOKEN}", "--skip-checks")
    stops = set()
    while (result := cloud.run(*command, stop_after=1)).status == 130:
        assert "run the same command again" in result.err
        stops.add(result.operations[-1])
    assert result.status == 0, result.err
    made = {"CreateBucket", "CreateSecret", "PutResourcePolicy", "PutObject", "CreateModel", "CreateTransformJob"}
    assert stops == made | {"DeleteObject", "DeleteSecret", "DeleteModel"}
    assert decoded(cloud.s3.get_object(Bucket="data", Key="out")["Body"].read()) == EXPECTED
    assert (len(jobs.jobs), each_once(jobs), cloud.inventory()) == (1, True, {"s3://data/out"})


def test_a_failed_job_shows_its_log_and_the_next_gets_only_the_rest(cloud, jobs, command, out):
    jobs.fail_after = 1
    cloud.gaps.simulation = {"EvalDecision": "implicitDeny"}
    failed = cloud.run(*command)
    assert f"do not allow s3:PutObject on arn:aws:s3:::{BUCKET}/mainstay/" in failed.err
    assert failed.status == 1
    assert "ended as Failed: AlgorithmError: See job logs. 3 of 7 records are answered" in failed.err
    assert "Out of memory" in failed.err.splitlines()[-2]
    assert "Bad HTTP status: 503" in failed.err.splitlines()[-1]
    assert all(name.startswith("s3://") for name in cloud.inventory())

    result = cloud.ok(*command, "--instances", "4", "--instance-type", "m5.4xlarge", "--image", CPU_IMAGE)
    assert result.sent("CreateTransformJob")["TransformResources"] == {
        "InstanceType": "ml.m5.4xlarge",
        "InstanceCount": 4,
    }
    assert (decoded(out.read_bytes()), each_once(jobs), cloud.inventory()) == (EXPECTED, True, set())


def test_a_part_that_lacks_a_line_is_never_written(cloud, jobs, command, out):
    jobs.lose_a_line = True
    assert "gave 2 lines for the 3 records from number 1" in cloud.run(*command, "--skip-checks").err
    assert out.read_bytes() == b""
    cloud.ok(*command, "--skip-checks")
    assert (decoded(out.read_bytes()), len(jobs.answered)) == (EXPECTED, 10)


@pytest.mark.parametrize(("part", "written"), [(0, 0), (2, 6)])
def test_answers_that_another_run_deletes_shift_no_line(cloud, jobs, command, out, monkeypatch, part, written):
    wait = JobRun._wait

    def wait_and_lose_a_part(*arguments):
        wait(*arguments)
        keys = [each["Key"] for each in cloud.s3.list_objects_v2(Bucket=BUCKET)["Contents"]]
        cloud.s3.delete_object(Bucket=BUCKET, Key=[key for key in keys if key.endswith(".out")][part])

    with monkeypatch.context() as patch:
        patch.setattr(JobRun, "_wait", wait_and_lose_a_part)
        assert f"from record {written + 1} on have gone" in cloud.run(*command, "--skip-checks").err
    assert decoded(out.read_bytes()) == EXPECTED[:written]
    cloud.ok(*command, "--skip-checks")
    assert decoded(out.read_bytes()) == EXPECTED


def test_a_running_job_is_its_inputs_and_its_models_until_it_is_cancelled(cloud, jobs, command, monkeypatch):
    monkeypatch.setattr(transform, "PART_RECORDS", 1)
    command = (*command, "--skip-checks")
    changes = len(cloud.ok(*command, "--dry-run", "--json").json["steps"])
    assert cloud.run(*command, stop_after=changes).operations[-1] == "CreateTransformJob"
    assert "runs for this output with another model" in cloud.refused(*command, "--env", "DTYPE=float16")
    command[1].write_bytes(RECORDS[0])
    assert "unfinished run of another input" in cloud.refused(*command)
    while (result := cloud.run(*command[:3], "--cancel", stop_after=1)).status == 130:
        pass
    assert result.status == 0, result.err
    assert [job["TransformJobStatus"] for job in jobs.jobs.values()] == ["Stopped"]
    assert cloud.inventory() == set()


def test_a_job_answers_in_the_format_of_an_lmi_endpoint(cloud, jobs):
    image = "763104351884.dkr.ecr.us-east-1.amazonaws.com/djl-inference:0.33.0-lmi15.0.0-cu128"
    cloud.tgi("old", scaled=False, container={"Image": image, "Environment": {"OPTION_MODEL_ID": "/opt/ml/model"}})
    cloud.s3.create_bucket(Bucket="data")
    cloud.s3.put_object(Bucket="data", Key="in", Body=RECORDS[0])
    result = cloud.ok("batch", "s3://data/in", "s3://data/out", "--from-endpoint", "old", "--image", GPU_IMAGE)
    variables = result.sent("CreateModel")["PrimaryContainer"]["Environment"]
    assert (variables["HF_MODEL_ID"], variables["MAINSTAY_LMI_FORMAT"]) == ("s3://models/llama/", "rolling")
    assert "OPTION_MODEL_ID" not in variables


def test_an_endpoints_settings_with_input_and_output_in_s3(cloud, jobs):
    cloud.tgi("old", scaled=False, model={"VpcConfig": {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}})
    cloud.s3.create_bucket(Bucket="data")
    cloud.s3.put_object(Bucket="data", Key="in", Body=b"\n".join(RECORDS))
    cloud.s3.put_object(Bucket="data", Key="other", Body=RECORDS[0])
    before = cloud.inventory()
    options = ("--from-endpoint", "old", "--image", GPU_IMAGE, "--plain-secrets", "--json")

    result = cloud.ok("batch", "s3://data/in", "s3://data/out", *options)
    assert decoded(cloud.s3.get_object(Bucket="data", Key="out")["Body"].read()) == EXPECTED
    model = result.sent("CreateModel")
    assert model["VpcConfig"]["Subnets"] == ["subnet-1"]
    assert model["PrimaryContainer"]["Environment"]["HF_MODEL_ID"] == "s3://models/llama/"
    assert result.sent("CreateTransformJob")["TransformResources"]["InstanceType"] == "ml.g5.2xlarge"
    assert cloud.inventory() == before | {"s3://data/out"}
    again = cloud.ok("batch", "s3://data/in", "s3://data/out", *options)
    assert (again.calls, again.json["errors"], again.json) == ([], 1, result.json)

    for places, cause in {
        ("s3://data/other", "s3://data/out"): "answers to another input",
        ("s3://data/in", "s3://data/other"): "did not write it",
        ("s3://data/none", "s3://data/new"): "there is no object",
        ("s3://data/in", "s3://nowhere/new"): "there is no bucket nowhere",
        ("s3://data/", "s3://data/new"): "one object",
    }.items():
        assert cause in cloud.refused("batch", *places, *options)
    template = ("--env", "MAINSTAY_CHAT_TEMPLATE=/opt/ml/model/chat.jinja")
    assert "a folder or a .tar.gz" in cloud.refused("batch", "s3://data/in", "s3://data/new", *options, *template)


def test_a_mainstay_endpoints_job_has_its_own_secret_and_none_of_its_monitoring(cloud, jobs, command, out):
    cloud.ok(*cloud.new(), "--env", f"HF_TOKEN={TOKEN}", "--monitoring")
    before = cloud.inventory()
    result = cloud.ok(*command[:3], "--from-endpoint", "chat")
    ours, its = result.sent("CreateModel")["PrimaryContainer"]["Environment"], cloud.environment()
    assert ours["HF_MODEL_ID"] == cloud.model()["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]["S3Uri"]
    assert ours[secrets.VARIABLE] != its[secrets.VARIABLE]
    assert TOKEN in result.sent("CreateSecret")["SecretString"]
    assert its.keys() - ours.keys() == {variables.METRICS_ENDPOINT, variables.METRICS_RELEASE}
    assert (decoded(out.read_bytes()), cloud.inventory()) == (EXPECTED, before)


def test_what_cannot_run_is_refused_before_anything_is_made(cloud, jobs, command):
    for options, cause in {
        ("--instance-type", "ml.p5.48xlarge"): "runs no transform job on ml.p5.48xlarge",
        ("--image", CPU_IMAGE): "this is the CPU image",
        ("--env", "MAX_TOTAL_TOKENS=many"): "MAX_TOTAL_TOKENS must be",
        ("--concurrency", "101"): "at most 100",
        ("--bucket", "nowhere"): "there is no bucket nowhere",
        ("--url", "http://127.0.0.1:1"): "does not go with --url",
    }.items():
        assert cause in cloud.refused(*command, *options)
    assert "a job needs --image, --model, --role, --instance-type" in cloud.refused(*command[:3])
    assert BUCKET not in [bucket["Name"] for bucket in cloud.s3.list_buckets()["Buckets"]]


def test_a_large_record_gets_a_payload_that_fits_and_cuda_12_its_driver(cloud, jobs, command):
    command[1].write_text(json.dumps({"inputs": "a" * (2 << 20)}))
    result = cloud.ok(*command, "--image", cloud.push("old", "12.8"), "--dry-run", "--json")
    job = result.json["steps"][-1]["parameters"]
    assert (job["MaxConcurrentTransforms"], job["MaxPayloadInMB"]) == (33, 3)
    assert job["TransformResources"]["TransformAmiVersion"] == "al2-ami-sagemaker-batch-gpu-535"
