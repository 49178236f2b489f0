"""The entry point of a stage's process: `python -m bench.gpu.stage NAME JOB`. It prints its figures as they come."""

import faulthandler
import signal
import sys
from importlib import import_module

import msgspec

from bench.gpu.job import Job, attempt
from bench.gpu.parts import STAGES
from bench.report import report


def main(stage: str, job: Job) -> None:
    # Out of time, it shows where each thread is, and leaves as after Ctrl-C, which stops its server.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    faulthandler.register(signal.SIGTERM, chain=True)
    faulthandler.enable()
    module, function = STAGES[stage].split(".")
    try:
        with attempt(stage):
            getattr(import_module(f"bench.gpu.{module}"), function)(job)
    except SystemExit as refusal:
        report(error=str(refusal))
    report(unfinished=False)


if __name__ == "__main__":
    main(sys.argv[1], msgspec.json.decode(sys.argv[2], type=Job))
