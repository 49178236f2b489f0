"""The real server as the stages run it: with faults at hand, its log in theirs, and its choices in their figures."""

import tempfile
from pathlib import Path
from typing import Self

from bench.gpu import faulty
from bench.gpu.job import Job
from bench.report import report
from bench.server import Json, Server

_DEFAULTS = {
    "MAINSTAY_LOAD_SECONDS": "120",  # so that a start that hangs shows its stacks within the part's time
    "MAINSTAY_DRAIN_SECONDS": "1",
}
_CHOICES = ("start_seconds", "dtype", "attention", "fused_kernels", "graph_rows", "max_total_tokens", "transport")


class BenchServer(Server):
    """A server for one job, whose engine can be made to fail."""

    connected: Json

    def __init__(self, job: Job, folder: Path | None = None) -> None:
        self._private = Path(tempfile.mkdtemp(dir=job.scratch))
        self.fault_file = self._private / "fault"
        env = _DEFAULTS | {faulty.VARIABLE: str(self.fault_file)}
        if job.shards > 1:
            env["NCCL_DEBUG"] = "INFO"
        flags = ["--model-id", str(folder or job.folder), "--num-shard", str(job.shards), *job.flags]
        super().__init__(*flags, command=faulty.COMMAND, env=env, echo=True)

    def __enter__(self) -> Self:
        super().__enter__()
        self.connected = self.line("Connected")
        report(
            **{name: self.connected[name] for name in _CHOICES},
            pool_tokens=self.pool_tokens,
            degraded=self.connected["degraded"],
            incidents_at_start=[each["detail"] for each in self.status()["incidents"]],
        )
        return self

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
