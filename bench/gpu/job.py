"""What each part of the benchmark is told, and the entry point of its process."""

import sys
import traceback
from importlib import import_module
from pathlib import Path

import msgspec

from bench.report import report


class Job(msgspec.Struct, frozen=True):
    name: str
    folder: str
    scratch: str
    shards: int
    rehearsal: bool
    flags: list[str]

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    @property
    def batches(self) -> tuple[int, ...]:
        return (1, 4) if self.rehearsal else (1, 32, 128)

    @property
    def served(self) -> Path:
        """Where the server's part leaves what transformers is to repeat."""
        return Path(self.scratch, f"{self.name}.json")

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


if __name__ == "__main__":
    module = {"transformers": "baseline"}.get(sys.argv[1], sys.argv[1])
    try:
        import_module(f"bench.gpu.{module}").run(msgspec.json.decode(sys.argv[2], type=Job))
    except SystemExit as refusal:
        report(error=str(refusal))
    except Exception as error:
        traceback.print_exc()
        report(error=f"{type(error).__name__}: {error}")
    else:
        report(done=True)
