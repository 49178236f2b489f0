"""A machine whose GPU is `libcuda.c` behind the real bindings, and whose kernels run on the CPU.

The bindings never let go of a driver, so all that touches it runs in a fork, which then dies by SIGKILL.
"""

import ctypes
import faulthandler
import fcntl
import os
import pickle
import resource
import signal
import subprocess
import traceback
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from msgspec import structs

from mainstay.engine.checkpoint import quantization_config
from mainstay.engine.device import hardware
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.kernels import matmul
from mainstay.engine.kv_cache import capacity as sizing
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.fd_store import RankStores
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Failure, Started, Submit, Token
from mainstay.engine.worker import startup
from tests.engine.checkpoints import config_of, save_tiny
from tests.engine.worker.test_memory_profile import GIB, OnACpu

pytest.importorskip("cuda.bindings.driver")
pytest.importorskip("triton")  # it has NVIDIA's cuda.h

GRANULARITY = 2 << 20
MAX_FORK_SECONDS = 120

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")


class Died(Exception):
    """A fork ended by this signal, before it had a result."""


@cache
def _built():
    """Return the folder of the library. It lasts as long as this process."""
    folder = TemporaryDirectory()
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}", "-o", f"{folder.name}/libcuda.so.1"]
    subprocess.run(["cc", Path(__file__).with_name("libcuda.c"), *options, "-ldl"], check=True)
    return folder


def _on_the_host(device_bytes, index):
    """Do as torch does with a GPU's addresses: wrap them, and hold on to what described them."""
    described = device_bytes.__cuda_array_interface__
    address, is_read_only = described["data"]
    [size] = described["shape"]
    assert not is_read_only
    buffer = (ctypes.c_uint8 * size).from_address(address)
    buffer.owner = device_bytes
    return torch.frombuffer(buffer, dtype=torch.uint8)


class Machine:
    """Holds what a supervisor does: one rank's stores, and the journal."""

    def __init__(self, folder):
        self.folder = folder.resolve()
        self.checkpoint = folder / "checkpoint"
        self.card = OnACpu(torch.device("cpu"), torch.float32, "A10G", free=[2 * GIB])
        (folder / "journal").touch()
        self.context = RankContext(0, [], folder / "meeting", folder, RankStores.create(), folder / "journal")
        self._library = f"{_built().name}/libcuda.so.1"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for store in self.context.stores:
            os.close(store.reader)
            os.close(store.writer)
        assert self.take_violations() == []

    def run(self, work, **switches):
        """Return what `work` returns in a new process. `no_vmm=True` sets the driver's GPU_NO_VMM, and so on."""
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                with os.fdopen(writer, "wb") as pipe:
                    pickle.dump(self._outcome(work, switches), pipe)
            finally:
                os.kill(os.getpid(), signal.SIGKILL)
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe:
            pickled = pipe.read()
        _, status = os.waitpid(pid, 0)
        if not pickled:
            raise Died(signal.Signals(os.WTERMSIG(status)).name)
        result, failure = pickle.loads(pickled)
        assert not failure, failure
        return result

    def _outcome(self, work, switches):
        try:
            self._become_gpu_process(switches)
            return work(), None
        except BaseException:
            return None, traceback.format_exc()

    def _become_gpu_process(self, switches):
        from mainstay.engine.kept_memory.cuda import DeviceBytes

        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(MAX_FORK_SECONDS)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        torch.set_num_threads(1)  # OpenMP's workers do not survive a fork
        os.environ["GPU_FOLDER"] = str(self.folder)
        os.environ.update({f"GPU_{name.upper()}": str(value) for name, value in switches.items()})
        ctypes.CDLL(self._library)  # the bindings then find it by its name
        DeviceBytes.as_tensor = _on_the_host
        # The card: the weights get a GPU's layout and the KV cache a GPU's size, though their device is the CPU.
        hardware.detect = lambda config, rank: self.card
        matmul._pack_for_torch_on_a_cpu = matmul._leave_unpacked
        size_kv_cache = sizing.size_kv_cache
        sizing.size_kv_cache = lambda config, **options: size_kv_cache(config, **options | {"device": "cuda"})

    def settings(self, quantize=None, **changes):
        """Return an engine's config for a tiny checkpoint, which is written if it is not there."""
        if not self.checkpoint.exists():
            save_tiny(self.checkpoint)
        files = [str(self.checkpoint / "model.safetensors")]
        plain = EngineConfig(config_of(self.checkpoint), files, 300, 8, 0, 1, gpus=1, step_tokens=64, pool_tokens=512)
        return structs.replace(plain, quantization=quantization_config.choose(quantize, None), **changes)

    def start(self, settings, capacity=None, trusts_memory=True, wait_for_promotion=None):
        """In a fork, start an engine: the first, or with a `capacity` a later one. Return it with its capacity."""
        restart_state = RestartState(capacity, trusts_memory=bool(capacity) and trusts_memory)
        heartbeat = Heartbeat(Heartbeat.blank(settings.max_batch_size))
        started = startup.start_engine(settings, None, self.context, restart_state, heartbeat, None, wait_for_promotion)
        self._engine, _ = started  # so that it is still whole when the process is killed
        self._engine.connect(0)
        return started

    def open_records(self):
        """In a fork, return how many handles, reservations and mappings it holds."""
        return ctypes.CDLL(self._library).open_records()

    def allocations(self):
        """Return the names of the allocations that anything still holds."""
        held = set()
        for path in self.folder.glob("gpu?-*"):
            with path.open() as probe:
                try:
                    fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    held.add(path.name)
        return held

    def take_violations(self):
        return self._take_lines("violations")

    def take_used_bytes(self):
        """Return how much was in use as each allocation was made, since the last call."""
        return list(map(int, self._take_lines("used-at-each-create")))

    def _take_lines(self, name):
        path = self.folder / name
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return lines


def new_request(new_tokens=40):
    """Return a greedy request whose prompt fills two pages and part of a third."""
    prompt = [7 * index % 300 for index in range(70)]
    return Submit(1, 1, 1, prompt, len(prompt), len(prompt) + new_tokens)


def serve(engine, request, until_length=None):
    """Run a request to its end or to this length, and return it as an HTTP worker would submit it again."""
    tokens = list(request.tokens)
    salts = request.salts
    engine.submit(0, request)
    while len(tokens) < (until_length or request.max_length):
        for event in engine.step().get(0, []):
            assert not isinstance(event, Failure), event
            if isinstance(event, Started):
                salts = event.salts
            elif isinstance(event, Token):
                tokens.append(event.id)
    return structs.replace(request, tokens=tokens, salts=salts, computed=len(tokens) - 1)
