"""`mainstay serve` with an engine that can be made to fail.

A file names the fault, the rows that must be decoding when it strikes, and the seconds that a kernel is to spin.
"""

import os
import signal
import sys
import time
from pathlib import Path

COMMAND = (sys.executable, "-P", "-m", "bench.gpu.faulty")
VARIABLE = "BENCH_FAULT_FILE"
STEPS_BEFORE_FAULT = 16
CYCLES_PER_SECOND = 1.5e9


def install() -> None:
    import torch

    from mainstay.engine.worker.worker import Batch, Worker

    forward, order, seen = Worker.forward, Path(os.environ[VARIABLE]), 0

    def faulty_forward(worker: Worker, batch: Batch) -> None:
        nonlocal seen
        rank = worker.model.rank
        hardware = worker.model.hardware
        if rank.rank == rank.world_size - 1 and order.exists():
            fault, rows, seconds = order.read_text().split()
            seen += sum(span.size == 1 for span in batch.spans) >= int(rows)
        if seen == STEPS_BEFORE_FAULT:
            seen = 0
            order.unlink()
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "assert":
                worker.sampled[torch.full((1,), 1 << 20, device=hardware.device)] = 0
            elif hardware.is_gpu:  # it ends by itself, so the card is never left busy
                torch.cuda._sleep(int(float(seconds) * CYCLES_PER_SECOND))
            else:
                time.sleep(float(seconds))
        forward(worker, batch)

    Worker.forward = faulty_forward  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    from mainstay.container import serve
    from mainstay.container.processes import launch

    if sys.argv[1] == "serve":
        sys.exit(serve.main(sys.argv[2:], COMMAND))
    if sys.argv[1] == "standby":
        install()
    launch.main()
