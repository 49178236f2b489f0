"""The image on a Docker engine."""

import json
import shutil
import subprocess
import uuid

from bench.image.running import ROOT, Call, Container, Image, output
from bench.server import Json

TAG = "mainstay-cpu-test"


def engine_runs() -> bool:
    return bool(shutil.which("docker")) and not subprocess.run(["docker", "info"], capture_output=True).returncode


class _Container(Container):
    def __init__(self, call: Call) -> None:
        self._name = f"{TAG}-{uuid.uuid4().hex[:8]}"
        options = ["--rm", "--read-only", "--network=none", "--shm-size=64m", "--tmpfs=/tmp", f"--user={call.user}"]
        options += [f"--env={name}={value}" for name, value in call.env.items()]
        options += [f"--volume={source}:{target}:ro" for target, source in call.mounts.items()]
        options += [f"--memory={call.memory_bytes}"] if call.memory_bytes else []
        super().__init__(["docker", "run", f"--name={self._name}", *options, TAG, *call.arguments])

    def inside(self) -> list[str]:
        return ["docker", "exec", self._name]

    def send(self, signal: str) -> None:
        output("docker", "kill", f"--signal={signal}", self._name)


class DockerImage(Image):
    """The image, built and run by Docker."""

    def build(self) -> None:
        # An argument with no value is taken from the environment.
        arguments = [f"--build-arg={name}" for name in ("BASE", "PLATFORM", "PIP_INDEX_URL", "TORCH_INDEX")]
        subprocess.run(["docker", "build", "--target=cpu", f"--tag={TAG}", *arguments, ROOT], check=True)

    def config(self) -> Json:
        config: Json = json.loads(output("docker", "image", "inspect", TAG))[0]["Config"]
        return config

    def size_bytes(self) -> int:
        # `docker image inspect` gives the compressed size on some engines.
        du = ["docker", "run", "--rm", "--network=none", "--entrypoint=du", TAG, "-sxb", "/"]
        return int(output(*du).split()[0])

    def run(self, call: Call) -> Container:
        return _Container(call)
