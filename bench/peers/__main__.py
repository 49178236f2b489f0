"""Has Mainstay and its peers take turns on the same workloads: `python -m bench.peers`. See docs/bench.md."""

import argparse
import os
import platform
import re
import signal
from pathlib import Path

from huggingface_hub import snapshot_download
from msgspec import json

from bench.peers import chart, servers
from bench.peers.contest import Contest
from bench.peers.results import Results, table
from bench.peers.servers import Contender
from bench.server import MODEL
from bench.workloads import WORKLOADS
from mainstay.infra.commands import options


def parse() -> tuple[argparse.Namespace, dict[str, Contender], Results]:
    parser = argparse.ArgumentParser("python -m bench.peers", description=__doc__)
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="TOML with a table for each server")
    add("--peer", action="append", default=[], metavar="NAME=COMMAND", help="repeat for several")
    add("--model-id", nargs="+", default=[MODEL], help="Hub ids or folders")
    add("--servers", nargs="+", metavar="NAME", help="default: mainstay, then all that are given")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--rounds", type=options.whole(1, 100), default=3, help="the median is reported; default: 3")
    add("--scale", type=options.number(0.001, 100), default=1.0, help="multiplies the number of requests")
    add("--out", type=Path, default=Path("build/peers"), metavar="FOLDER", help="for the results, chart and logs")
    add("--resume", action="store_true", help="keep the folder's measurements, and take only those that are missing")
    arguments = parser.parse_args()
    try:
        known = servers.contenders(arguments.config, arguments.peer)
        if unknown := set(arguments.servers or ()) - set(known):
            raise ValueError(f"no such server: {', '.join(unknown)}. There are: {', '.join(known)}")
        if unknown := {name for server in known.values() for name in server.workloads or ()} - set(WORKLOADS):
            raise ValueError(f"no such workload: {', '.join(unknown)}")
        chosen = {name: known[name] for name in arguments.servers or known}
        results = results_so_far(arguments)
        for name in {measurement.server for measurement in results.measurements} & set(chosen):
            if results.commands[name] != chosen[name].command:
                raise ValueError(f"{name} was measured with another command: give this one a name of its own")
        return arguments, chosen, results
    except (OSError, ValueError) as error:
        parser.error(str(error))


def results_so_far(arguments: argparse.Namespace) -> Results:
    path = arguments.out / "results.json"
    cpus = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpus.read_text() if cpus.exists() else "")
    new = Results(f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores", arguments.scale)
    if not path.exists():
        return new
    if not arguments.resume:
        raise ValueError(f"{path} holds an earlier run: pass --resume, or another --out")
    old = json.decode(path.read_bytes(), type=Results)
    if (old.processor, old.scale) != (new.processor, new.scale):
        raise ValueError(f"{path} was measured at --scale {old.scale:g} on {old.processor}, so it does not compare")
    old.failures.clear()
    return old


def folder_of(model_id: str) -> Path:
    if Path(model_id).is_dir():
        return Path(model_id).absolute()
    return Path(snapshot_download(model_id, allow_patterns=["*.txt", "*.safetensors", "*.json", "tokenizer*"]))


def main() -> None:
    arguments, contenders, results = parse()
    folders = {Path(model_id).name: folder_of(model_id) for model_id in arguments.model_id}
    arguments.out.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):  # so that `timeout` too leaves no server running
        signal.signal(number, signal.default_int_handler)
    try:
        for model, folder in folders.items():
            Contest(results, arguments.out, model, folder).run(contenders, arguments.workloads, arguments.rounds)
    except KeyboardInterrupt:
        raise SystemExit("interrupted: --resume goes on from here") from None
    finally:
        results.save(arguments.out / "results.json")
        if results.measurements:
            print(table(results))
            chart.draw(results, arguments.out / "peers.svg")
    if results.failures:
        raise SystemExit(f"failed: {', '.join(results.failures)}")


if __name__ == "__main__":
    main()
