"""The rates of decoding on random AWQ and FP8 weights, and on 16-bit ones of the same shape.

Each stage also measures the kernels alone, for its kind of format and those near it.
"""

import json
from math import gcd
from pathlib import Path

import torch
from torch import Tensor

from bench.gpu import products, speed, weights
from bench.gpu.job import Job, attempt
from bench.gpu.server import BenchServer
from bench.report import report
from mainstay.engine.kernels.matmul import FP8_MATMUL, QUANTIZED_MATMUL, WIDENED_MATMUL

_CODE_DEVIATION = 4.6  # of a uniform nibble


def run_unquantized(job: Job) -> None:
    _measure(job, Path(job.folder))
    products.measure(job, experts=("plain",), dense={WIDENED_MATMUL: ("plain",)})


def run_awq(job: Job) -> None:
    config = weights.config_of(job)
    group = gcd(128, config.hidden_size, config.intermediate_size)

    def matrix(outputs: int, inputs: int) -> dict[str, Tensor]:
        def nibbles(rows: int) -> Tensor:
            return torch.randint(-(2**31), 2**31, (rows, outputs // 8), dtype=torch.int32, device=job.device)

        scales = torch.full((inputs // group, outputs), inputs**-0.5 / _CODE_DEVIATION, dtype=torch.float16)
        return {"qweight": nibbles(inputs), "qzeros": nibbles(inputs // group), "scales": scales}

    form = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    _measure(job, weights.write(job, matrix, form))
    dense = {QUANTIZED_MATMUL: ("awq", "int8", "Q2_K", "Q4_K", "Q6_K", "IQ3_S"), WIDENED_MATMUL: ("awq", "Q6_K")}
    products.measure(job, experts=("awq",), dense=dense)


def run_fp8(job: Job) -> None:
    def matrix(outputs: int, inputs: int) -> dict[str, Tensor]:
        levels = torch.randn(outputs, inputs, device=job.device).to(torch.float8_e4m3fn)
        return {"weight": levels, "weight_scale": torch.tensor(inputs**-0.5)}

    _measure(job, weights.write(job, matrix, {"quant_method": "fp8", "activation_scheme": "dynamic"}))
    dense = {QUANTIZED_MATMUL: ("nvfp4", "fp8"), FP8_MATMUL: ("fp8 channels", "fp8")}
    products.measure(job, experts=("mxfp4", "nvfp4", "fp8"), dense=dense)


def _measure(job: Job, folder: Path) -> None:
    """The 16-bit weights come first and leave the smallest pool, so the others take their prompts' lengths."""
    noted = Path(job.scratch, "prompt-tokens.json")
    prompt_tokens = json.loads(noted.read_text()) if noted.exists() else {}
    with BenchServer(job, folder) as server:
        rates = {}
        for rows in job.batches:
            with attempt(f"a batch of {rows}"):
                rates[rows] = speed.decode(server, rows, prompt_tokens.get(str(rows), speed.PROMPT_TOKENS))
                report(decode=rates)
    lengths = {str(rows): each["prompt_tokens"] for rows, each in rates.items() if "prompt_tokens" in each}
    noted.write_text(json.dumps(lengths | prompt_tokens))
