import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import ROOT

pytestmark = pytest.mark.slow

# Compiling refuses nothing that is too large; only the launch would.
SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.fixture(scope="module")
def compilations():
    def compile(capability):
        command = [sys.executable, "-m", "tests.engine.kernels.triton.compiling", str(capability)]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    with ThreadPoolExecutor(2) as threads:
        yield {capability: threads.submit(compile, capability) for capability in SHARED_KB}


@pytest.mark.parametrize("capability", SHARED_KB)
def test_triton_kernels_compile_within_shared_memory_and_all_before_serving(compilations, capability):
    done = compilations[capability].result()
    assert done.returncode == 0, done.stderr
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert {each["kernel"] for each in built} == {
        "_add_norm",
        "_gated",
        "_rotate_store",
        "_attend",
        "_join",
        "_causal_conv",
        "_scan",
        "_multiply",
        "_sum_parts",
        "_widen",
    }
    assert {each["dtype"] for each in built} == {"float16", "bfloat16" if capability >= 80 else "float16"}
    assert [each for each in built if each["shared"] > SHARED_KB[capability] * 1024] == []
    assert [each for each in built if each["spilled"] or not each["at_start"]] == []
    assert capability < 80 or all(each["tensor_cores"] for each in built if each["kernel"] in ("_attend", "_multiply"))
