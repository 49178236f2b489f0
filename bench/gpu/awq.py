"""One stream's speed on random AWQ weights, in the shape of the checkpoint that was served in 16 bits."""

import json
import shutil
import tempfile
from math import gcd
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bench.gpu import speed
from bench.gpu.job import Job
from bench.report import report
from bench.server import Server

_CODE_DEVIATION = 4.6  # of a uniform nibble


def _write(source: Path, folder: Path) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((folder / "config.json").read_text())
    group = gcd(128, config["hidden_size"], config["intermediate_size"])
    config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    (folder / "config.json").write_text(json.dumps(config))
    for file in source.glob("*.safetensors"):
        tensors = load_file(file)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            (outputs, inputs), module = tensors.pop(name).shape, name.removesuffix(".weight")
            for part, rows in (("qweight", inputs), ("qzeros", inputs // group)):
                tensors[f"{module}.{part}"] = torch.randint(-(2**31), 2**31, (rows, outputs // 8), dtype=torch.int32)
            scale = inputs**-0.5 / _CODE_DEVIATION
            tensors[f"{module}.scales"] = torch.full((inputs // group, outputs), scale, dtype=torch.float16)
        save_file(tensors, folder / file.name, {"format": "pt"})


def run(job: Job) -> None:
    with tempfile.TemporaryDirectory(dir=job.scratch) as private:
        folder = Path(private, "model")
        _write(Path(job.folder), folder)
        flags = ["--model-id", str(folder), "--num-shard", str(job.shards), "--max-batch-size", "1", *job.flags]
        with Server(*flags, env={"TMPDIR": private}) as server:
            report(fused_kernels=server.line("Connected")["fused_kernels"])
            report(failed_self_checks=[line["kernel"] for line in server.logged("A kernel failed its self-check")])
            [path] = Path(private).glob("*/engine.sock")
            report(decode=speed.decode(path, 1, speed.prompt_tokens_for(1, server.status()["kv_tokens_total"])))
