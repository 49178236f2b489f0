"""The CPU image's size, time to ready and memory, as a serverless endpoint would run it: `python -m bench.image`."""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from bench.image.choose import cpu_image
from bench.image.model import copy_model
from bench.image.running import Call, Container
from bench.report import report

IMAGE_BYTES = 1_500_000_000
READY_SECONDS = 10.0
MEMORY_BYTES = 3_000_000_000
PROMPT_TOKENS = 1000
CALLERS = 4


def work(container: Container) -> int:
    """Kill the engine once and then fill the KV cache, so that every page is touched. Returns the pool's tokens."""
    container.settled()
    container.signal_engine("KILL")
    pool: int = container.settled()["kv_tokens_total"]

    def generate(seed: int) -> None:
        prompt = random.Random(seed).choices(range(100, 20_000), k=PROMPT_TOKENS)
        container.call("/generate", {"inputs": prompt, "parameters": {"max_new_tokens": 8}})

    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(generate, range(pool // PROMPT_TOKENS + 1)))
    container.signal_engine("KILL")
    container.settled()
    return pool


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--built", action="store_true", help="use the image that the last run or test built")
    parser.add_argument("--rounds", type=int, default=5, help="how many starts are timed")
    parser.add_argument("flags", nargs="*", help="for the server, after --")
    arguments = parser.parse_args()
    image = cpu_image()
    if not arguments.built:
        image.build()
    size = image.size_bytes()
    report(image_gb=round(size / 1e9, 2), limit=IMAGE_BYTES / 1e9)

    with tempfile.TemporaryDirectory() as folder:
        model = copy_model(Path(folder, "model"))
        call = Call(["serve", *arguments.flags], mounts={"/opt/ml/model": model}, user=1000, memory_bytes=MEMORY_BYTES)
        starts = []
        for _ in range(arguments.rounds):
            with image.run(call) as container:
                container.ready()
                starts.append(round(time.monotonic() - container.began, 1))
        report(ready_s=median(starts), each=starts, limit=READY_SECONDS)

        with image.run(call) as container, ThreadPoolExecutor(1) as executor:
            container.ready()
            container.settled()
            idle = peak = container.memory_bytes()
            report(idle_gb=round(idle / 1e9, 2))
            working = executor.submit(work, container)
            while not working.done():
                peak = max(peak, container.memory_bytes())
                time.sleep(0.5)
            report(peak_gb=round(peak / 1e9, 2), kv_pool_tokens=working.result(), limit=MEMORY_BYTES / 1e9)
    return int(size > IMAGE_BYTES or median(starts) > READY_SECONDS or peak > MEMORY_BYTES)


raise SystemExit(main())
