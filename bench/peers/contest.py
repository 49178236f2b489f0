"""The servers of one model take turns at each workload, so that a machine whose speed drifts favours none."""

import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from bench import workloads
from bench.peers import limits, servers
from bench.peers.results import Measurement, Results
from bench.peers.servers import Contender
from bench.report import report
from bench.server import Client
from bench.workloads import WARM_UP, WORKLOADS
from mainstay.infra.bench.summary import summarize
from mainstay.infra.bench.targets import Url
from mainstay.infra.bench.trace import Failure


@dataclass
class Contest:
    """Measures every server on one model, and adds the measurements to `results`."""

    results: Results
    out: Path
    model: str
    folder: Path

    def run(self, contenders: dict[str, Contender], chosen: list[str], rounds: int) -> None:
        started: dict[str, servers.Started] = {}
        with ExitStack() as stack:
            for done in range(rounds):
                turns = [
                    (workload, name)
                    for workload in chosen
                    for name, contender in contenders.items()
                    if workload in (contender.workloads or WORKLOADS)
                    and self.results.rounds(self.model, name, workload) <= done
                ]
                if turns:
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                        self.results.limits.append(executor.submit(limits.measure).result())
                for workload, name in turns:
                    if self._label(name) in self.results.failures:
                        continue
                    with self._noting_failure(name):
                        if name not in started:
                            started[name] = self._start(stack, name, contenders[name])
                        with started[name].turn() as client:
                            self._keep(self._measure(client, name, workload))

    def _start(self, stack: ExitStack, name: str, contender: Contender) -> servers.Started:
        self.results.commands[name] = contender.command
        log = self.out / re.sub(r"[^\w.-]", "_", f"{name}.{self.model}.log")
        return stack.enter_context(servers.running(contender, log, self.folder, self.model))

    def _measure(self, client: Client, server: str, name: str) -> Measurement:
        served_as = Url(client.url).model()
        workloads.run(client, WARM_UP, model=served_as)
        workload = replace(WORKLOADS[name], requests=max(round(WORKLOADS[name].requests * self.results.scale), 1))
        before = psutil.cpu_times()
        figures = summarize(workloads.run(client, workload, model=served_as))
        stolen_share = limits.stolen_share(before, psutil.cpu_times())
        if figures["prompt_tokens"] != sum(workload.shared_tokens + prompt for prompt, _ in workload.lengths()):
            raise RuntimeError(f"it counted {figures['prompt_tokens']} prompt tokens in {name}, not those sent")
        work = limits.least_work(limits.size_of(self.folder), workload)
        return Measurement(self.model, server, name, work, figures, stolen_share)

    def _keep(self, taken: Measurement) -> None:
        self.results.measurements.append(taken)
        self.results.save(self.out / "results.json")
        rate = taken.figures["output_tokens_per_s"]
        report(model=self.model, server=taken.server, workload=taken.workload, output_tokens_per_s=rate)

    def _label(self, server: str) -> str:
        return f"{server} on {self.model}"

    @contextmanager
    def _noting_failure(self, server: str) -> Iterator[None]:
        try:
            yield
        except (Failure, OSError, RuntimeError) as error:
            self.results.failures[self._label(server)] = str(error)
            report(model=self.model, server=server, error=str(error))
