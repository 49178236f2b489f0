"""The image where no engine runs: built by buildah on a base from debootstrap, and run in namespaces of its own.

It needs root on Debian, with buildah, debootstrap and iproute2. It keeps all that it makes under .image/.
"""

import ast
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from bench.image.running import ROOT, Call, Container, Image, output
from bench.server import Json, wait_for

SUITE = "bookworm"
STORE = ROOT / ".image"
BUILDAH = ("buildah", "--storage-driver=vfs", f"--root={STORE}/storage", f"--runroot={STORE}/run")
BASE = f"localhost/{SUITE}"


class _Container(Container):
    """A container that is started with `unshare`. Under `buildah run` the entry point would not be PID 1."""

    def __init__(self, root: Path, config: Json, call: Call) -> None:
        self._user = call.user
        steps = [
            ["ip", "link", "set", "lo", "up"],
            ["mount", "--bind", "-o", "ro", f"{root}", f"{root}"],
            *(["mount", "-t", "tmpfs", "tmpfs", f"{root}/{folder}"] for folder in ("tmp", "dev", "sys")),
            ["cp", "-a", "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", f"{root}/dev"],
            ["mkdir", "-p", f"{root}/dev/shm", f"{root}/sys/fs/cgroup", f"{root}/sys/devices/system/cpu"],
            ["mount", "-t", "tmpfs", "-o", "size=64m", "shm", f"{root}/dev/shm"],
            ["mount", "--bind", "-o", "ro", "/sys/devices/system/cpu", f"{root}/sys/devices/system/cpu"],
            *(["mount", "--bind", "-o", "ro", str(source), f"{root}{at}"] for at, source in call.mounts.items()),
            # The limit is stated where Docker states it, but nothing enforces it.
            ["sh", "-c", 'echo "$0" > "$1"', str(call.memory_bytes or "max"), f"{root}/sys/fs/cgroup/memory.max"],
        ]
        variables = [*config["Env"], "HOSTNAME=0123456789ab", f"HOME={'/' if call.user else '/root'}"]
        variables += [f"{name}={value}" for name, value in call.env.items()]
        start = ["exec", "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", f"--root={root}"]
        start += [f"--wd={config['WorkingDir']}", f"--setuid={call.user}", f"--setgid={call.user}"]
        start += ["/usr/bin/env", "-i", *variables, *config["Entrypoint"], *call.arguments]
        # Docker also lets any user have port 80. The setting is this network namespace's own.
        script = ["echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start", *map(shlex.join, [*steps, start])]
        super().__init__(["unshare", "--mount", "--net", "sh", "-ec", "\n".join(script)])

    def inside(self) -> list[str]:
        user = [f"--setuid={self._user}", f"--setgid={self._user}"]
        return ["nsenter", f"--target={self._first()}", "--mount", "--net", "--pid", "--root", "--wd", *user]

    def send(self, signal: str) -> None:
        output("kill", f"-{signal}", str(self._first()))

    def _first(self) -> int:
        outer = psutil.Process(self.process.pid)
        return wait_for(lambda: (outer.name() == "unshare" and outer.children()) or None)[0].pid


class BuildahImage(Image):
    """The image, built and run without a container engine."""

    def __init__(self, target: str = "cpu") -> None:
        missing = [tool for tool in ("buildah", "debootstrap", "ip") if not shutil.which(tool)]
        if missing or os.geteuid():
            raise SystemExit(
                "This needs a running Docker engine, or root on Debian with buildah, debootstrap, iproute2"
            )
        self._target = target
        self._name = f"mainstay-{target}"

    def build(self, *arguments: str) -> None:
        if BASE not in output(*BUILDAH, "images", "--format={{.Name}}").split():
            _make_base()
        with tempfile.TemporaryDirectory() as folder:
            options = ["--isolation=chroot", "--pull-never", f"--target={self._target}", f"--tag={self._name}"]
            options += [f"--build-arg={each}" for each in (f"BASE={BASE}", "PLATFORM", "TORCH_INDEX", *arguments)]
            subprocess.run([*BUILDAH, "build", *options, *_pip_as_here(Path(folder)), ROOT], check=True)
        if self._name in output(*BUILDAH, "containers", "--format={{.ContainerName}}").split():
            output(*BUILDAH, "rm", self._name)
        output(*BUILDAH, "rmi", "--prune")
        output(*BUILDAH, "from", "--pull-never", f"--name={self._name}", self._name)

    def config(self) -> Json:
        config: Json = json.loads(output(*BUILDAH, "inspect", "--type=image", self._name))["OCIv1"]["config"]
        return config

    def size_bytes(self) -> int:
        return int(output("du", "-sxb", self._root()).split()[0])

    def run(self, call: Call) -> Container:
        return _Container(self._root(), self.config(), call)

    def _root(self) -> Path:
        return Path(output(*BUILDAH, "mount", self._name))


def _make_base() -> None:
    mirrors = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian").split()
    if not mirrors:
        raise SystemExit("apt knows of no Debian mirror to make the base from: run `apt-get update`")
    with tempfile.TemporaryDirectory(dir=STORE) as folder:
        base = Path(folder, "base")
        subprocess.run(["unshare", "--mount", "debootstrap", "--variant=minbase", SUITE, base, mirrors[0]], check=True)
        output("chroot", base, "apt-get", "clean")
        container = output(*BUILDAH, "from", "scratch")
        output(*BUILDAH, "add", container, base, "/")
        output(*BUILDAH, "commit", "--rm", container, BASE)


def _pip_as_here(folder: Path) -> list[str]:
    """Return mounts that give the build's pip this machine's index, certificates and wheels. None is in the image."""
    lines = (line.partition("=") for line in output(sys.executable, "-m", "pip", "config", "list").splitlines())
    pip_config = {name.rpartition(".")[2]: ast.literal_eval(value) for name, _, value in sorted(lines, reverse=True)}
    settings: dict[str, str] = {
        name: pip_config[name] for name in ("index-url", "trusted-host", "proxy") if name in pip_config
    }
    mounts = {"/etc/pip.conf": str(folder / "pip.conf")}
    for name in ("cert", "find-links"):
        paths = [path for path in pip_config.get(name, "").split() if Path(path).exists()]
        if here := {f"/run/{name}-{number}": path for number, path in enumerate(paths)}:
            settings[name] = " ".join(here)
            mounts |= here
    (folder / "pip.conf").write_text("[global]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items()))
    return [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
