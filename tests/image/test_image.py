"""The CPU image, built and then run as SageMaker and TGI's users run it: `make image-test`.

Every container here has no network, a read-only root and 64 MB of /dev/shm.
"""

import re
from itertools import islice

import pytest

from bench.image.choose import cpu_image
from bench.image.model import copy_model
from bench.image.running import ROOT, Call
from bench.server import MODEL, wait_for

STRANGER = 54321  # a user whom /etc/passwd does not know
FRANCE = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 1, "return_full_text": False}}
STORY = {
    "inputs": "Once upon a time",
    "parameters": {"max_new_tokens": 64, "ignore_eos": True, "temperature": 0.8, "seed": 1},
    "stream": True,
}


@pytest.fixture(scope="module")
def image(request):
    image = cpu_image()
    if not request.config.getoption("--built"):
        image.build()
    return image


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A cache as TGI leaves it."""
    folder = tmp_path_factory.mktemp("data") / "hub" / f"models--{MODEL.replace('/', '--')}"
    copy_model(folder / "snapshots" / ("0" * 40))
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("0" * 40)
    folder.parents[1].chmod(0o755)
    return folder.parents[1]


@pytest.fixture(scope="module")
def mounted(data):
    return {"/opt/ml/model": next(data.glob("hub/*/snapshots/*"))}


@pytest.fixture(scope="module")
def endpoint(image, mounted):
    variables = {"PORT": "80", "MAX_TOTAL_TOKENS": "2048", "DTYPE": "float32", "WAITING_SERVED_RATIO": "1.2"}
    with image.run(Call(["serve", "--threads=1"], variables, mounted, STRANGER)) as container:
        container.ready()
        yield container


def text_of(events):
    return "".join(event["token"]["text"] for event in events)


def test_it_is_small_and_labelled(image):
    assert image.size_bytes() <= 1_500_000_000
    labels = {"com.amazonaws.sagemaker.capabilities.accept-bind-to-port": "true", "mainstay.cuda": "none"}
    assert labels.items() <= image.config()["Labels"].items()


def test_each_package_is_pinned_and_none_is_for_a_gpu(endpoint):
    def pins(text):
        return {re.sub(r"[-_]", "-", line.lower()).removesuffix("+cpu") for line in text.split()}

    installed = pins(endpoint.shell("/opt/mainstay/bin/pip --no-cache-dir freeze --exclude mainstay"))
    assert installed <= pins((ROOT / "constraints.txt").read_text())
    assert [pin for pin in installed if re.match(r"triton|cuda|nvidia-(?!ml-py)", pin)] == []


def test_sagemaker_s_call_serves_the_mounted_model_as_pid_1_and_not_as_root(endpoint):
    assert endpoint.shell("tr '\\0' ' ' < /proc/1/cmdline").endswith("mainstay-entrypoint serve --threads=1")
    assert endpoint.shell("stat -c %u /proc/1; df -m --output=size /dev/shm | tail -1").split() == [f"{STRANGER}", "64"]
    assert (endpoint.port, endpoint.ready()["hostname"], endpoint.call("/ping")) == (8080, "0.0.0.0", None)
    assert endpoint.call("/invocations", FRANCE) == [{"generated_text": " Paris"}]
    assert endpoint.call("/info")["max_total_tokens"] == 2048


def test_its_only_warning_names_the_variables_without_effect(endpoint):
    [warning] = [line for line in endpoint.lines if '"level":"INFO"' not in line]
    assert '"settings":["PORT","WAITING_SERVED_RATIO"]' in warning


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_it_heals_and_leaves_no_process_behind(endpoint, signal):
    undisturbed = text_of(endpoint.stream("/invocations", STORY))
    [engine] = endpoint.settled()["engine_pids"]
    arriving = endpoint.stream("/invocations", STORY)
    events = list(islice(arriving, 2))
    endpoint.shell(f"kill -{signal} {engine}")
    events += arriving
    assert (text_of(events), events[-1]["timings"]["resumes"]) == (undisturbed, 1)
    assert events[-1]["timings"]["recomputed_tokens"] == 0
    assert wait_for(lambda: str(engine) not in endpoint.shell("ls /proc").split())


def test_sigterm_lets_a_stream_finish_and_the_port_can_be_sagemaker_s_choice(image, mounted):
    variables = {"HF_MODEL_ID": "/opt/ml/model", "SAGEMAKER_BIND_TO_PORT": "9001", "MAINSTAY_DRAIN_SECONDS": "300"}
    with image.run(Call(["serve", "--threads=1"], variables, mounted)) as container:
        assert container.ready()["port"] == 9001
        arriving = container.stream("/invocations", STORY)
        next(arriving)
        container.send("TERM")
        assert (list(arriving)[-1]["index"], container.wait()) == (64, 0)
        assert container.logged("Draining")[0]["requests"] == 1


@pytest.mark.parametrize(
    ("arguments", "variables", "layout", "port"),
    [(["--model-id", MODEL], {}, "", 80), ([], {"MODEL_ID": MODEL, "PORT": "3000"}, "hub", 3000)],
    ids=["flags and a newer cache", "variables and an older cache"],
)
def test_tgi_s_call_reuses_its_cache(image, data, arguments, variables, layout, port):
    with image.run(Call(arguments, variables, {"/data": data / layout}, STRANGER)) as container:
        assert container.ready()["port"] == port
        assert container.call("/generate", FRANCE) == {"generated_text": " Paris"}
        assert container.shell("/opt/mainstay/bin/text-generation-launcher --version").startswith("mainstay ")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["serve"], {}, "no model was named"),
        (["serve"], {"HF_MODEL_ID": "/opt/ml/model"}, "has no config.json"),
        (["serve"], {"HF_MODEL_ID": MODEL}, "could not be fetched from the Hub"),
        (["--model-id", MODEL], {"ROPE_SCALING": "yarn"}, "ROPE_SCALING must be one of"),
    ],
    ids=str,
)
def test_a_start_that_cannot_work_ends_with_one_line(image, arguments, variables, message):
    with image.run(Call(arguments, variables)) as container:
        assert container.wait() in (1, 2)
    first, line = container.lines
    assert '"message":"Starting"' in first
    assert message in line


@pytest.mark.parametrize("private", ["", "model.safetensors"])
def test_a_model_that_the_user_may_not_read(image, tmp_path, private):
    model = copy_model(tmp_path / "model")
    (model / private).chmod(0o700)
    with image.run(Call(["serve"], mounts={"/opt/ml/model": model}, user=STRANGER)) as container:
        assert container.wait() == 1
    assert f"cannot be read by user {STRANGER}" in container.lines[-1]
