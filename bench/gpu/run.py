"""One run of the benchmark. Its report is on disk after each figure, and its logs after each line."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bench.gpu import findings
from bench.gpu.job import Job
from bench.gpu.parts import LARGE, PARTS, SMALL, TINY
from bench.server import Json

ROOT = Path(__file__).parents[2]
LEAST_BYTES_FOR_LARGE = 20 << 30
# For a stage that is out of time to stop its server, which then logs the incidents that are still open.
STOP_SECONDS = 15.0
SHOWN_LOG_CHARACTERS = 3000


class CannotRun(Exception):
    """There is no card to measure."""


class Run:
    """One run of the benchmark. It starts each stage in a process of its own, and gathers the report."""

    def __init__(
        self, out: Path, work: Path, scratch: Path, model: Path | None, shards: int, rehearsal: bool, flags: list[str]
    ) -> None:
        self._out, self._work, self._scratch = out, work, scratch
        self._model, self._shards, self._rehearsal, self._flags = model, shards, rehearsal, flags
        self._card: Json = {}
        self._models: dict[str, Json] = {}
        self._part_seconds: dict[str, int] = {}
        self._began = time.monotonic()

    def part(self, name: str, deadline: float) -> None:
        """Run those of the part's stages that no earlier part has. Weights that were not written are tried again."""
        began, log = time.monotonic(), self._out.with_name(f"gpu-{name}.log")
        log.write_bytes(b"")
        if not self._card:
            self._stage("card", self._job(SMALL), self._card, log, deadline)
        if "error" in self._card:
            raise CannotRun(self._card["error"])
        for job in map(self._job, PARTS[name].models):
            stages = self._models.setdefault(job.name, {})
            for stage in PARTS[name].stages:
                if stage not in stages or (stage == "weights" and "error" in stages[stage]):
                    stages[stage] = {}
                    self._stage(stage, job, stages[stage], log, deadline)
        self._part_seconds[name] = round(time.monotonic() - began)
        self.save()

    def save(self) -> Json:
        report = findings.compose(self._card, self._models, self._shards, bool(self._flags))
        report |= {"seconds": round(time.monotonic() - self._began), "part_seconds": self._part_seconds}
        draft = self._out.with_name(f".{self._out.name}")  # so that a run that is killed leaves a whole report
        draft.write_text(json.dumps(report, indent=2) + "\n")
        draft.replace(self._out)
        return report

    def _job(self, name: str) -> Job:
        if self._model:
            name = self._model.resolve().name
        elif self._rehearsal:
            name = TINY
        elif name == LARGE and self._card["memory_bytes"] * self._shards < LEAST_BYTES_FOR_LARGE:
            self._card["not_run"] = f"{LARGE}, which does not fit: {SMALL} takes its place"
            name = SMALL
        folder = self._model.resolve() if self._model else self._work / name
        return Job(name, str(folder), str(self._scratch), self._shards, self._rehearsal, not self._model, self._flags)

    def _stage(self, name: str, job: Job, figures: Json, log: Path, deadline: float) -> None:
        print(f"{job.name}: {name}", file=sys.stderr, flush=True)
        figures["unfinished"] = True
        for given in self._figures(name, job, log, deadline):
            figures |= given
            self.save()
        if figures.pop("unfinished"):
            late = time.monotonic() >= deadline
            figures.setdefault("error", "it ran out of time" if late else "its process ended early")
        self.save()
        if "error" in figures:
            end = log.read_text(errors="replace")[-SHOWN_LOG_CHARACTERS:]
            print(
                f"{job.name}: {name} failed: {figures['error']}\n{log} ends with:\n{end}", file=sys.stderr, flush=True
            )

    def _figures(self, name: str, job: Job, log: Path, deadline: float) -> Iterator[Json]:
        """Yield a stage's figures as they come. It is a process, so that whatever it does to the card ends with it."""
        if time.monotonic() >= deadline:
            return
        command = [sys.executable, "-P", "-m", "bench.gpu.stage", name, job.encode()]
        with log.open("ab", buffering=0) as file:
            file.write(f"=== {job.name}: {name}\n".encode())
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=file, env=self._environment(), start_new_session=True
            ) as stage:

                def kill() -> None:
                    with suppress(ProcessLookupError):
                        os.killpg(stage.pid, signal.SIGKILL)  # a server's processes die with its supervisor

                left = deadline - time.monotonic()
                timers = [threading.Timer(left, stage.terminate), threading.Timer(left + STOP_SECONDS, kill)]
                try:
                    for timer in timers:
                        timer.start()
                    for line in stage.stdout or ():
                        file.write(line)
                        if line.startswith(b"{"):
                            yield json.loads(line)
                finally:
                    for timer in timers:
                        timer.cancel()
                    kill()

    def _environment(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = {"TRITON_CACHE_DIR": str(self._work / "kernels")} | dict(os.environ)
        environment |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
        return environment | {"CUDA_VISIBLE_DEVICES": ""} if self._rehearsal else environment
