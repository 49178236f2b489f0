"""`mainstay list`, in an account with endpoints of every kind."""

from tests.infra.cloud import CPU_IMAGE, TOKEN


def test_an_empty_region_says_so(cloud):
    result = cloud.ok("list")
    assert (result.out, result.err) == ("", "There is no endpoint of Mainstay in us-east-1.\n")


def test_it_lists_ours_and_on_request_the_others(cloud):
    cloud.ok(*cloud.new("plain"), "--instances", "2")
    cloud.ok(*cloud.new("idle"), "--scale-to-zero")
    cloud.ok("deploy", "small", "--image", CPU_IMAGE, "--model", cloud.folder, "--role", "serving", "--serverless")
    cloud.tgi("old")
    later_format = [{"Key": "mainstay:format", "Value": "99"}]
    cloud.sagemaker.add_tags(ResourceArn=cloud.endpoint("plain")["EndpointArn"], Tags=later_format)

    ours = cloud.ok("list")
    rows = [line.split() for line in ours.out.splitlines()[1:]]
    assert [row[:2] for row in rows] == [[name, "InService"] for name in ("idle", "plain", "small")]
    assert (rows[1][2:4], rows[2][2]) == (["2", "ml.g5.xlarge"], "serverless")
    assert all("s3://" in line for line in ours.out.splitlines()[1:])
    assert "--all also lists the 1 " in ours.err

    everything = cloud.ok("list", "--all", "--json")
    old = everything.json["endpoints"][1]
    assert (old["endpoint"], old["managed"], old["model"], old["instances"]) == ("old", False, "s3://models/llama/", 2)
    assert (everything.calls, TOKEN in everything.out) == ([], False)

    cloud.sagemaker.delete_model(ModelName="old-tgi")
    assert cloud.ok("list", "--all", "--json").json["endpoints"][1]["model"] is None


def test_tags_that_may_not_be_read_do_not_stop_it(cloud):
    cloud.tgi("old", scaled=False)
    cloud.denied = {"ListTags"}
    assert "You may not read the tags of 1," in cloud.ok("list").err
    [old] = cloud.ok("list", "--all", "--json").json["endpoints"]
    assert (old["endpoint"], old["managed"]) == ("old", None)
