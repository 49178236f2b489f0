"""`deploy` refuses an attention back end that the engine would, in the engine's words."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from mainstay.engine.attention import flash, torch_flash
from mainstay.engine.device import hardware
from mainstay.engine.kernels import selection
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import AttentionShape
from mainstay.infra.planning import attention, instances, variables
from tests.infra.cloud import CPU_IMAGE

CAPABILITIES = {
    "ml.m5.xlarge": 0,
    "ml.g4dn.xlarge": 75,
    "ml.g5.xlarge": 86,
    "ml.p5.4xlarge": 90,
    "ml.p6-b300.48xlarge": 103,
    "ml.g7e.2xlarge": 120,
}
SHAPES = [
    *(AttentionShape(4, 1, size) for size in (64, 100, 256, 512, 576)),
    *(AttentionShape(4, 1, size, latent_size=latent) for size, latent in [(576, 512), (192, 64)]),
    AttentionShape(4, 1, 64, score_cap=50.0),
    AttentionShape(4, 1, 64, has_sinks=True),
]


def refusal(check, *arguments):
    try:
        check(*arguments)
    except StartError as error:
        return str(error)
    return None


def test_deploy_and_the_engine_have_the_same_objections(monkeypatch):
    for module in (flash, hardware):  # as in an image that has every package
        monkeypatch.setattr(module, "find_spec", lambda _: True)
    monkeypatch.setattr(torch_flash, "reads_pages", lambda: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    back_ends = ("auto", "triton-cudnn", "triton-flash", "flash-attn", "torch-flash", "triton", "gather")
    dtypes = [("", ""), ("float16", "fp8"), ("bfloat16", ""), ("float32", "")]
    for case in itertools.product(back_ends, CAPABILITIES, dtypes, SHAPES):
        asked, instance_type, (dtype, cache_dtype), layer = case
        environment = {"HF_MODEL_ID": "a/b", "MAINSTAY_ATTENTION_BACKEND": asked, "DTYPE": dtype}
        settings, _ = variables.server_settings(environment | {"KV_CACHE_DTYPE": cache_dtype})
        shape, capability = SimpleNamespace(attention_shapes=[SHAPES[0], layer]), CAPABILITIES[instance_type]
        device = torch.device("cuda" if capability else "cpu")
        fp8 = torch.float8_e4m3fn if cache_dtype else None
        found = hardware.Hardware(device, getattr(torch, dtype or "float16"), capability=capability, kv_cache_dtype=fp8)
        config = SimpleNamespace(attention=None if asked == "auto" else asked, custom_kernels=True)
        served = refusal(selection.candidates, config, shape, found)
        assert refusal(attention.check, settings, instances.machine(instance_type), shape, environment) == served, case


@pytest.mark.slow
def test_nothing_is_made_for_a_back_end_that_the_instance_cannot_run(cloud):
    on_cpus = ("--image", CPU_IMAGE, "--instance-type", "m5.xlarge")
    for asked, where in [("flash-attn", on_cpus), ("torch-flash", ("--instance-type", "g4dn.xlarge"))]:
        line = cloud.refused(*cloud.new(), *where, "--env", f"MAINSTAY_ATTENTION_BACKEND={asked}")
        assert "compute capability 8.0 or more. To do without, pass --unset MAINSTAY_ATTENTION_BACKEND" in line
    cloud.ok(*cloud.new(), "--env", "MAINSTAY_ATTENTION_BACKEND=torch-flash", "--dry-run")
