import json
import subprocess
import sys

import pytest

from tests import ROOT
from tests.engine.kernels.triton.test_compiles import SHARED_KB

pytestmark = pytest.mark.slow

# Compiling is slow, so the cards share the forms between them.
FORMS = {
    75: ["mxfp4", "dense:q3_k", "lora"],
    80: ["plain"],
    86: ["act-order", "dense:iq2", "dense:awq", "lora"],
    89: ["fp8", "dense:w8a8"],
    90: ["mxfp4", "dense:q2_k", "dense:awq", "lora"],
    100: ["nvfp4"],
    120: ["plain", "dense:q6_k", "lora"],
}


@pytest.fixture(scope="module")
def compilations():
    wanted = [f"{capability}={form}" for capability, forms in FORMS.items() for form in (*forms, "sampler")]
    command = [sys.executable, "-m", "tests.engine.kernels.triton.compiling_weights", *wanted]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("capability", SHARED_KB)
def test_experts_narrow_formats_lora_and_sampling_compile_within_a_cards_means_before_serving(compilations, capability):
    built = [each for each in compilations if each["capability"] == capability]
    assert {each["kernel"] for each in built} >= {
        "_route",
        "_grouped_multiply",
        "_combine",
        "_penalize",
        "_filter",
        "_draw",
    }
    assert {each["form"] for each in built} == {*FORMS[capability], "sampler"}
    assert [each for each in built if each["shared"] > SHARED_KB[capability] * 1024] == []
    assert [each for each in built if each["spilled"] or not each["at_start"]] == []
    assert capability < 80 or all(each["tensor_cores"] for each in built if each["kernel"].endswith("multiply"))


def test_the_common_formats_take_few_instructions_a_weight(compilations):
    """Once a tile passes through shared memory, or two warps dequantize the same weights, 4 bits take over 10."""
    counted = [each for each in compilations if "instructions" in each]
    assert {each["capability"] for each in counted} == {86, 89, 90}
    assert [each for each in counted if each["instructions"] > (6.5 if each["rows"] <= 32 else 9.5)] == []
