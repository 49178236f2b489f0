"""Runs `mainstay serve` on loopback as a user would, for the benchmarks, the demo and the tests."""

import http.client
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import psutil

if TYPE_CHECKING:  # the tests of clients run where the server's libraries are not installed
    from mainstay.container.processes.launch import Launch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAINSTAY = (str(Path(sys.executable).with_name("mainstay")),)

Json = dict[str, Any]
Result = TypeVar("Result")


def wait_for(poll: Callable[[], Result | None], seconds: float = 60.0) -> Result:
    """Call `poll` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := poll()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.02)
    return result


def wire(path: str, body: object, connection: str = "close") -> bytes:
    """Return a POST request as its bytes, for callers who hold the socket themselves."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nConnection: {connection}\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


class Reply(NamedTuple):
    """A whole HTTP response."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)


class Client:
    """An HTTP client of a server on loopback. A request with a body is a POST, and one without is a GET."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.api_key: str | None = None  # for `status` alone

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def send(self, path: str, body: object = None, headers: Mapping[str, str] = {}) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(
            "GET" if data is None else "POST", path, data, {"Content-Type": "application/json", **headers}
        )
        return connection

    def call(self, path: str, body: object = None, headers: Mapping[str, str] = {}) -> Reply:
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def stream(self, path: str, body: object, headers: Mapping[str, str] = {}) -> Iterator[Json]:
        with closing(self.send(path, body, headers)) as connection, connection.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.status}: {response.read(500)!r}")
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def status(self) -> Json:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        status: Json = self.call("/status", headers=headers).json
        return status

    def status_when(self, **wanted: object) -> Json:
        """Wait until `/status` has these values, and return it."""
        return wait_for(lambda: status if wanted.items() <= (status := self.status()).items() else None)

    def idle(self) -> Json:
        return self.status_when(state="ready", running=0, queued=0, kv_tokens_used=0)

    def settled(self) -> Json:
        return self.status_when(state="ready", standby_ready=True)

    def metrics(self) -> dict[str, float]:
        samples = (line.rsplit(" ", 1) for line in self.call("/metrics").body.decode().splitlines() if line[0] != "#")
        return {name: float(value) for name, value in samples}


class Server(Client):
    """A running `mainstay serve` and its log. `with` waits until it is ready, and stops it at the end.

    With `echo`, each line of its log is also written to our standard error as it comes.
    """

    def __init__(
        self,
        *flags: str,
        command: Sequence[str] = MAINSTAY,
        env: Mapping[str, str] = {},
        echo: bool = False,
        **popen_options: Any,
    ) -> None:
        super().__init__(0)
        self.api_key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else env.get("API_KEY")
        self._echo = echo
        self.lines: list[bytes] = []
        self.process = subprocess.Popen(
            [*command, "serve", "--hostname", "127.0.0.1", "--port", "0", *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **env},
            **popen_options,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        try:
            wait_for(lambda: self.logged("Connected") or self.process.poll() is not None, seconds=600)
            if not self.logged("Connected"):
                raise RuntimeError(f"the server ended with {self.wait()}: {self.lines[-5:]}")
        except BaseException:
            self.stop()
            raise
        self.port = self.logged("Connected")[0]["port"]
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def logged(self, message: str | None = None, **fields: object) -> list[Json]:
        wanted = fields if message is None else {"message": message, **fields}
        return [record for record in map(json.loads, self.lines[:]) if wanted.items() <= record.items()]

    def line(self, message: str | None = None, **fields: object) -> Json:
        """Wait for such a log line, and return the latest. The log lags the replies."""
        return wait_for(lambda: self.logged(message, **fields))[-1]

    def line_of(self, request_id: str) -> Json:
        return self.line(request_id=request_id, target="text_generation_router::server")

    def family(self) -> list[psutil.Process]:
        """Return the supervisor and all its descendants."""
        supervisor = psutil.Process(self.process.pid)
        return [supervisor, *supervisor.children(recursive=True)]

    def workers(self) -> list[psutil.Process]:
        """Return the HTTP workers. It sends no request, since they may be frozen."""
        from mainstay.handler.protocol.shared_files import Status, read

        return [psutil.Process(pid) for pid in read(self.launch().shared_files.status, Status).worker_pids]

    def launch(self) -> "Launch":
        """Return what the supervisor tells its children. The arbiter's arguments say where it is."""
        from mainstay.container.processes.launch import Launch
        from mainstay.handler.protocol.shared_files import read

        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if "arbiter" in (arguments := child.cmdline()):
                    self._launch_path = Path(arguments[arguments.index("arbiter") + 1])
        return read(self._launch_path, Launch)

    def signal_engine(self, number: int) -> int:
        pid: int = wait_for(lambda: self.status()["engine_pids"])[0]
        os.kill(pid, number)
        return pid

    def wait(self, seconds: float = 60.0) -> int:
        code = self.process.wait(seconds)
        self._reader.join(seconds)
        return code

    def stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.wait(35)
        self.process.kill()

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            for line in output:
                self.lines.append(line)
                if self._echo:
                    sys.stderr.buffer.write(line)
                    sys.stderr.flush()
