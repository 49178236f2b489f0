"""Checks the kernels, measures speed and heals faults on this machine's GPU: `python -m bench.gpu`.

It needs no network, and each of its parts ends within 8 minutes. Flags that it does not know go to `mainstay serve`.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from bench.gpu import parts
from bench.gpu.run import CannotRun, Run


def _parse() -> argparse.Namespace:
    listed = "\n".join(f"  {name:10} {part.about}" for name, part in parts.PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m bench.gpu",
        description=__doc__,
        epilog=f"parts, the most telling first:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--part", nargs="+", action="extend", choices=parts.PARTS, metavar="PART", help="default: all")
    parser.add_argument("--model", type=Path, help="a folder of real weights. Default: random ones of two shapes")
    parser.add_argument("--num-shard", type=int, default=1, help="how many GPUs to use")
    parser.add_argument("--out", type=Path, help="the logs go beside it. Default: gpu-report[-PART].json")
    parser.add_argument("--work", type=Path, help="a folder that keeps the weights and kernels for the next run")
    parser.add_argument("--seconds", type=float, default=450, help="a part still running after this long is stopped")
    parser.add_argument("--rehearse", action="store_true", help="go through the motions on a CPU, with a tiny model")
    given, flags = parser.parse_known_args()
    given.flags = flags
    given.out = given.out or Path("-".join(["gpu-report", *(given.part or [])]) + ".json")
    if given.model and not (given.model / "config.json").is_file():
        parser.error(f"--model must be a folder with a config.json, and {given.model} is not")
    if given.out.is_dir() or not os.access(given.out.parent, os.W_OK):
        parser.error(f"--out must name a file in a folder that can be written, and {given.out} does not")
    if given.work and given.work.is_file():
        parser.error(f"--work must be a folder, and {given.work} is a file")
    objections = {name: parts.objection(name, given.num_shard, bool(given.model)) for name in parts.PARTS}
    for name in given.part or []:
        if objections[name]:
            parser.error(f"--part {name} cannot be run: {objections[name]}")
    given.part = given.part or [name for name, objection in objections.items() if not objection]
    return given


def main() -> int:
    given = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        work = (given.work or Path(scratch)).resolve()
        run = Run(given.out, work, Path(scratch), given.model, given.num_shard, given.rehearse, given.flags)
        try:
            for name in dict.fromkeys(given.part):
                run.part(name, time.monotonic() + given.seconds)
        except CannotRun as error:
            print(f"Cannot go on: {error}", file=sys.stderr)
            return 2
    report = run.save()
    print(json.dumps({name: report[name] for name in ("goals", "failures", "seconds")}, indent=2))
    print(f"The whole report is in {given.out}, and the logs are beside it", file=sys.stderr)
    return int(bool(report["failures"]))


if __name__ == "__main__":
    sys.exit(main())
