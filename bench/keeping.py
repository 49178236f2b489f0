"""What kept memory costs while nothing fails: `python -m bench.keeping`.

Two servers take turns at each workload, one of them with `--keep-memory false`.
"""

import argparse
from dataclasses import replace
from statistics import median

from bench import workloads
from bench.report import report
from bench.server import MODEL, Server
from bench.workloads import WARM_UP, WORKLOADS
from mainstay.infra.bench.summary import summarize
from mainstay.infra.bench.workload import Workload


def rate(server: Server, workload: Workload) -> float:
    return float(summarize(workloads.run(server, workload))["output_tokens_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=MODEL)
    parser.add_argument("--rounds", type=int, default=7, help="the median of their ratios is reported")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="repeat for several; default: all")
    arguments = parser.parse_args()
    flags = ("--model-id", arguments.model_id)
    with Server(*flags) as keeping, Server(*flags, "--keep-memory", "false") as plain:
        for server in (keeping, plain):
            workloads.run(server, WARM_UP)
        for name in arguments.workload or WORKLOADS:
            # One request for each client: the shorter a turn, the less the machine's speed drifts between the two.
            workload = replace(WORKLOADS[name], requests=WORKLOADS[name].clients or 1)
            ratios = []
            for number in range(arguments.rounds):
                turns = (keeping, plain) if number % 2 else (plain, keeping)
                rates = {server: rate(server, workload) for server in turns}
                ratios.append(round(rates[keeping] / rates[plain], 3))
            report(workload=name, kept_over_not_kept=median(ratios), least=min(ratios), most=max(ratios))


if __name__ == "__main__":
    main()
