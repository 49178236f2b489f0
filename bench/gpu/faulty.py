"""`mainstay serve` with an engine that can be made to fail.

A file names the fault, the process that is to fail, the rows that must be decoding when it strikes, and the seconds
that a kernel is to spin. A spare engine reads the same file, and is not that process.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

COMMAND = (sys.executable, "-P", "-m", "bench.gpu.faulty")
VARIABLE = "BENCH_FAULT_FILE"
ONLY_NCCL = "BENCH_ONLY_NCCL"  # set, the ranks do without symmetric memory
STEPS_BEFORE_FAULT = 16
CYCLES_PER_SECOND = 1.5e9


def order(file: Path, fault: str, pid: int, rows: int, spin_seconds: float) -> None:
    """Write the file in one piece, since an engine may read it at any moment."""
    draft = file.with_suffix(".draft")
    draft.write_text(f"{fault} {pid} {rows} {spin_seconds}")
    draft.replace(file)


def install() -> None:
    import torch

    from mainstay.engine.distributed import symmetric
    from mainstay.engine.worker.worker import Batch, Worker

    if ONLY_NCCL in os.environ:
        symmetric.suits = lambda hardware, world_size: False
    forward = Worker.forward
    file = Path(os.environ[VARIABLE])
    seen = 0

    def faulty_forward(worker: Worker, batch: Batch) -> torch.Tensor | None:
        nonlocal seen
        hardware = worker.model.hardware
        with suppress(FileNotFoundError):
            fault, pid, rows, seconds = file.read_text().split()
            seen += int(pid) == os.getpid() and sum(span.size == 1 for span in batch.spans) >= int(rows)
        if seen == STEPS_BEFORE_FAULT:
            seen = 0
            file.unlink()
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "assert":
                worker.sampled[torch.full((1,), 1 << 20, device=hardware.device)] = 0
            elif hardware.is_gpu:  # it ends by itself, so the card is never left busy
                torch.cuda._sleep(int(float(seconds) * CYCLES_PER_SECOND))
            else:
                time.sleep(float(seconds))
        return forward(worker, batch)

    Worker.forward = faulty_forward  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    from mainstay.container import serve
    from mainstay.container.processes import launch

    if sys.argv[1] == "serve":
        sys.exit(serve.main(sys.argv[2:], COMMAND))
    if sys.argv[1] == "standby":
        install()
    launch.main()
