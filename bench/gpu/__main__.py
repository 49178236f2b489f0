"""Checks the kernels, measures speed and heals faults on this machine's GPU: `python -m bench.gpu`.

It needs no network and ends within 8 minutes. Flags that it does not know go to `mainstay serve`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from shutil import rmtree

from bench.gpu import findings
from bench.gpu.job import Job
from bench.server import Json

ROOT = Path(__file__).parents[2]
LEAST_FOR_8B = 20 << 30


def run_part(name: str, job: Job, deadline: float) -> Json:
    """Each part is a process, so that whatever it does to the card ends with it. It prints its figures as they come."""
    if time.monotonic() >= deadline:
        return {"error": "no time was left for it"}
    print(f"{job.name}: {name}", file=sys.stderr, flush=True)
    environment = {"TRITON_CACHE_DIR": f"{job.scratch}/kernels"} | dict(os.environ)
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, "-m", "bench.gpu.job", name, job.encode()]
    figures: Json = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as part:

        def stop() -> None:
            with suppress(ProcessLookupError):
                os.killpg(part.pid, signal.SIGKILL)  # a server's processes die with its supervisor

        timer = threading.Timer(deadline - time.monotonic(), stop)
        timer.start()
        try:
            for line in part.stdout or ():
                if line.startswith(b"{"):
                    figures |= json.loads(line)
        finally:
            timer.cancel()
            stop()
    if not figures.pop("done", False):
        figures.setdefault("error", "it ran out of time" if time.monotonic() >= deadline else "its process ended early")
    return figures


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", type=Path, help="a folder of real weights. Default: random ones of two shapes")
    parser.add_argument("--num-shard", type=int, default=1, help="how many GPUs to use")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--seconds", type=float, default=465, help="parts still running after this long are stopped")
    parser.add_argument("--rehearse", action="store_true", help="go through the motions on a CPU, with a tiny model")
    given, flags = parser.parse_known_args()
    if given.model and not (given.model / "config.json").is_file():
        parser.error(f"--model must be a folder with a config.json, and {given.model} is not")
    if not os.access(given.out.parent, os.W_OK):
        parser.error(f"--out cannot be written in {given.out.parent}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    began = time.monotonic()
    deadline = began + given.seconds
    names = [given.model.resolve().name] if given.model else ["tiny"] if given.rehearse else ["llama-8b", "llama-1b"]
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [
            Job(name, str(given.model or Path(scratch, name)), scratch, given.num_shard, given.rehearse, flags)
            for name in names
        ]
        card, models = run_part("card", jobs[0], deadline), {}
        if "error" in card:
            print(f"Cannot go on: {card['error']}", file=sys.stderr)
            return 2
        if jobs[0].name == "llama-8b" and not given.model and card["memory_bytes"] * given.num_shard < LEAST_FOR_8B:
            card["not_run"] = f"{jobs.pop(0).name}, which does not fit"
        for job in jobs:
            parts = ["weights"] * (not given.model) + ["kernels", "served", "transformers"]
            parts += ["awq"] * (job is jobs[0] and not given.model)
            models[job.name] = {name: run_part(name, job, deadline) for name in parts}
            if not given.model:
                rmtree(job.folder, ignore_errors=True)
    report = findings.compose(card, models, given.num_shard) | {"seconds": round(time.monotonic() - began)}
    given.out.write_text(json.dumps(report, indent=2) + "\n")
    print(json.dumps({name: report[name] for name in ("goals", "failures", "seconds")}, indent=2))
    print(f"The whole report is in {given.out}", file=sys.stderr)
    return int(bool(report["failures"]))


if __name__ == "__main__":
    sys.exit(main())
