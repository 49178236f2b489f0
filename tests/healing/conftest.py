import pytest

from bench.server import Server
from tests import ROOT
from tests.healing.faulty import COMMAND


@pytest.fixture(scope="session")
def faulty(tiny, tmp_path_factory):
    """Makes servers whose engines have the faults of `tests.healing.faulty`."""

    def make(*flags, model=tiny, **env):
        folder = tmp_path_factory.mktemp("faults")
        env = {"FAULTS": str(folder), "MAINSTAY_HANG_SECONDS": "1.5", "DTYPE": "float32"} | env
        server = Server("--model-id", str(model), *flags, command=COMMAND, env=env, cwd=ROOT)
        server.start_switch = folder / "start"
        server.script = folder / "script"
        server.scribble = folder / "scribble"
        return server

    return make
