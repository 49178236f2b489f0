"""The real server as the stages run it: with faults at hand, its log in theirs, and its choices in their figures."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

import pynvml

from bench.gpu import faulty
from bench.gpu.job import Job
from bench.report import report
from bench.server import Json, Server, wait_for
from mainstay.engine.device import driver

_DEFAULTS = {
    "MAINSTAY_LOAD_SECONDS": "120",  # so that a start that hangs shows its stacks within the part's time
    "MAINSTAY_DRAIN_SECONDS": "1",
}
_CHOICES = (
    "start_seconds",
    "dtype",
    "attention",
    "fused_kernels",
    "graph_rows",
    "graph_tokens",
    "max_total_tokens",
    "transport",
    "keeps_memory",
    "has_spare",
    "spare_bytes",
)
SPARE_START_SECONDS = 90.0


def used_bytes(job: Job) -> int | None:
    """Return the memory in use on each of the job's GPUs. It asks NVML, since a CUDA context would add its own."""
    with suppress(pynvml.NVMLError), driver.nvml():
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return int(sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)) // job.shards
    return None


class BenchServer(Server):
    """A server for one job, whose engine can be made to fail."""

    connected: Json

    def __init__(
        self, job: Job, folder: Path | None = None, own_flags: tuple[str, ...] = (), only_nccl: bool = False
    ) -> None:
        self._expects_spare = False
        self._private = Path(tempfile.mkdtemp(dir=job.scratch))
        self.fault_file = self._private / "fault"
        env = _DEFAULTS | {faulty.VARIABLE: str(self.fault_file)}
        if job.shards > 1:
            env["NCCL_DEBUG"] = "INFO"
        if only_nccl:
            env[faulty.ONLY_NCCL] = "1"
        if job.rehearsal:  # a CPU has none by default
            env["MAINSTAY_SPARE_ENGINE"] = "true"
        flags = ["--model-id", str(folder or job.folder), "--num-shard", str(job.shards), *job.flags, *own_flags]
        super().__init__(*flags, command=faulty.COMMAND, env=env, echo=True)

    def __enter__(self) -> Self:
        super().__enter__()
        self.connected = self.line("Connected")
        self._expects_spare = self.connected["has_spare"]
        try:
            self.wait_for_spare()  # its start would slow what is measured
        except BaseException:
            self.stop()
            raise
        report(
            **{name: self.connected[name] for name in _CHOICES},
            pool_tokens=self.pool_tokens,
            degraded=self.connected["degraded"],
            incidents_at_start=[each["detail"] for each in self.status()["incidents"]],
        )
        return self

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        report(steps_out_of_memory=len(self.logged("Out of memory: shrinking the step")))

    def wait_for_spare(self) -> None:
        """Wait until the spare engine is ready, if there is to be one. One that fails that is not waited for again."""
        try:
            wait_for(lambda: not self._expects_spare or self.status()["spare_ready"], SPARE_START_SECONDS)
        except TimeoutError:
            self._expects_spare = False
            report(spare_was_late=True)

    @property
    def pool_tokens(self) -> int:
        return int(self.connected["pages"] * self.connected["page_tokens"])

    @property
    def engine_socket(self) -> Path:
        """An abstract address, which begins with a null byte."""
        return Path(self.launch().shared_files.engine_socket)

    def prompt_tokens_for(self, rows: int, wanted: int, new_tokens: int) -> int:
        """Return `wanted`, or less where the pool or the context could not hold the batch. Below 1, nothing fits."""
        page = self.connected["page_tokens"]
        room: int = min(self.pool_tokens // rows // page * page, self.connected["max_total_tokens"])
        return min(wanted, room - new_tokens)
