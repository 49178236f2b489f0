"""The real children with faults built in. `python -m tests.healing.faulty serve ...` is `mainstay serve` on them.

A prompt's first token names its fault. With `ONCE` as its second, the fault happens only the first time.
"""

import ctypes
import dataclasses
import os
import sys
import time
import uuid
import warnings
from pathlib import Path

CRASH, RAISE, HANG, NAN, OOM, LOSE, STARVE, UNFINISHED, NOISE, LOOP, PREFILL, WEDGE, SLOW = range(1000, 1013)
RANK_HANG, RANK_FAULT, RANK_OOM = range(1100, 1103)  # these strike once, in the rank that the second token names
TOWER_HANG, TOWER_SLOW, PROCESSOR_CRASH = range(11, 14)  # these are the widths of images
ONCE = 2000
SCRIPTED = 424242  # with this seed, the answer is the token ids in the file `script`
AFTER_TOKENS = 3
COMMAND = (sys.executable, "-m", "tests.healing.faulty")


def strikes(fault, sequence, after=AFTER_TOKENS):
    request = sequence.request
    if sequence.tokens[0] != fault or len(sequence.tokens) < request.prompt_length + after:
        return False
    marker = Path(os.environ["FAULTS"], str(request.key))
    first = not marker.exists()
    marker.touch()
    return first or sequence.tokens[1] != ONCE


def stuck_in_a_kernel():
    ctypes.PyDLL(None).pause()  # holds the interpreter's lock, as a call into a hung driver can
    time.sleep(3600)


def install_for_images():
    import torch

    from mainstay.engine.vision import encoding

    read_pixels, encode = encoding.read_pixels, encoding.encode
    widths = []

    def faulty_read_pixels(image):
        widths.append(image.width)
        if image.width == PROCESSOR_CRASH:
            time.sleep(0.1)  # so that it strikes in the middle of others' steps
            ctypes.string_at(0)
        return read_pixels(image)

    def faulty_encode(tower, inputs, hardware, between):
        if widths[-1] == TOWER_HANG:
            time.sleep(3600)
        if widths[-1] == TOWER_SLOW:
            with encoding.InPieces(hardware, between):
                for _ in range(60):
                    time.sleep(0.05)
                    torch.zeros(1)
        return encode(tower, inputs, hardware, between)

    encoding.read_pixels, encoding.encode = faulty_read_pixels, faulty_encode


def install():
    import torch

    from mainstay.engine.core.engine import Engine
    from mainstay.engine.core.runner import SampledToken, StepOutput
    from mainstay.engine.device import hardware
    from mainstay.engine.device.hardware import as_memory_error
    from mainstay.engine.kernels import selfcheck
    from mainstay.engine.worker import startup
    from mainstay.engine.worker.model_runner import ModelRunner
    from mainstay.engine.worker.worker import Worker
    from tests.healing import scribbler

    scribbler.install()
    install_for_images()
    forward, sample, commit, begin = ModelRunner.forward, ModelRunner.sample, Engine._commit, startup.start_engine

    worker_forward, check, detect = Worker.forward, selfcheck.error_of, hardware.detect

    def faulty_start(*arguments):
        switch = Path(os.environ["FAULTS"], "start")
        if switch.exists() and switch.read_text() == "crash":
            raise RuntimeError("the device has fallen off the bus")
        while switch.exists():
            time.sleep(0.01)
        return begin(*arguments)

    def faulty_forward(runner, rows):
        for row in rows:
            if strikes(CRASH, row.sequence) or (row.start and not row.samples and strikes(PREFILL, row.sequence, 0)):
                ctypes.string_at(0)
            if strikes(RAISE, row.sequence):
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            if strikes(HANG, row.sequence):
                stuck_in_a_kernel()
            if row.size > 10 and strikes(OOM, row.sequence, 0):
                with as_memory_error():
                    torch.empty(2**60, dtype=torch.uint8)
            if row.sequence.tokens[0] == SLOW:
                time.sleep(0.02)
            if strikes(NOISE, row.sequence):
                os.write(2, b"a C library \xff complains\n")
                warnings.warn("a Python library warns", stacklevel=1)
        return forward(runner, rows)

    def faulty_sample(runner, rows, forwarded):
        with torch.inference_mode():
            for index, row in enumerate(row for row in rows if row.samples):
                if strikes(NAN, row.sequence):
                    runner.worker._hidden[index] = torch.nan
        wait = sample(runner, rows, forwarded)
        return lambda: [dictated(row) or outcome for row, outcome in zip(rows, wait(), strict=True)]

    def dictated(row):
        request = row.sequence.request
        if request.sampling.seed == SCRIPTED and row.samples:
            script = Path(os.environ["FAULTS"], "script").read_text().split()
            return StepOutput([SampledToken(int(script[row.end - request.prompt_length]))])
        return StepOutput([SampledToken(3000 + row.end % 7)]) if row.sequence.tokens[0] == LOOP else None

    def faulty_worker_forward(worker, batch):
        marker = Path(os.environ["FAULTS"], "-".join(map(str, batch.tokens[:2])))
        if batch.tokens[0] >= RANK_HANG and batch.tokens[1:] == [worker.model.rank.rank] and not marker.exists():
            marker.touch()
            if batch.tokens[0] == RANK_HANG:
                stuck_in_a_kernel()
            if batch.tokens[0] == RANK_FAULT:
                raise torch.AcceleratorError("device-side assert triggered")
            if batch.tokens[0] == RANK_OOM:
                torch.empty(2**60, dtype=torch.uint8)
        return worker_forward(worker, batch)

    def faulty_check(kernel, *arguments):
        if kernel == os.environ.get("FAULTY_KERNEL"):
            ctypes.string_at(0)
        return 1.0 if kernel == os.environ.get("WRONG_KERNEL") else check(kernel, *arguments)

    def with_a_gpu_s_name(settings, rank=0):
        return dataclasses.replace(detect(settings, rank), uuid=uuid.UUID(int=rank + 1))

    def faulty_commit(engine, chunk, output):
        commit(engine, chunk, output)
        sequence = chunk.sequence
        if not sequence.is_running:
            return
        if strikes(LOSE, sequence):
            engine._drop(sequence)
        elif strikes(STARVE, sequence):
            engine.scheduler.remove(sequence)
        elif strikes(UNFINISHED, sequence):
            engine._outbox[sequence.client][-1].last = True
            engine._drop(sequence)
        elif strikes(WEDGE, sequence):
            engine.scheduler.schedule = list

    startup.start_engine, Engine._commit = faulty_start, faulty_commit
    ModelRunner.forward, ModelRunner.sample = faulty_forward, faulty_sample
    Worker.forward, selfcheck.error_of, hardware.detect = faulty_worker_forward, faulty_check, with_a_gpu_s_name


if __name__ == "__main__":
    from mainstay.container import cli
    from mainstay.container.processes import launch

    if sys.argv[1] == "serve":
        sys.exit(cli.main(COMMAND))
    if sys.argv[1] == "standby":
        install()
    launch.main()
