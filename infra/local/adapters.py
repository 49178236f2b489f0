"""Does for adapter components what SageMaker does: unpacks each, registers it with the server, and routes calls."""

import asyncio
import shutil
import sys
import tarfile
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from urllib.parse import quote, urlencode

from mainstay.infra.local.errors import Invalid, ModelError
from mainstay.infra.local.objects import Objects
from mainstay.infra.local.target import Target

IDENTIFIER = "X-Amzn-SageMaker-Adapter-Identifier"
ALIAS = "X-Amzn-SageMaker-Adapter-Alias"
PING_EVERY_SECONDS = 1.0
REGISTER_SECONDS = 55.0  # within boto3's time limit for the call that waits for it


@dataclass
class Component:
    """An adapter inference component."""

    name: str
    endpoint: str
    base: str
    artifact_url: str
    tags: list[dict[str, str]]
    folder: Path | None = None  # where its archive is unpacked
    failure: str | None = None
    created: float = field(default_factory=time.time)
    modified: float = field(default_factory=time.time)

    @property
    def headers(self) -> dict[str, str]:
        return {IDENTIFIER: self.name, ALIAS: self.name}


class Adapters:
    """The adapter components. Whoever changes one holds `lock`."""

    def __init__(self, target: Target, objects: Objects, folder: Path) -> None:
        self.components: dict[str, Component] = {}
        self.lock = asyncio.Lock()
        self._target = target
        self._objects = objects
        self._folder = folder
        self._bases: dict[str, set[str]] = {}  # of each endpoint that has had an adapter

    def find(self, endpoint: str, name: str | None) -> Component | None:
        """Return the adapter that a call names, or None for the base.

        An endpoint that never had an adapter takes any name. On another, a wrong one would pass for an adapter's.
        """
        component = self.components.get(name or "")
        if component and component.endpoint == endpoint:
            if component.failure:
                raise Invalid(f"Inference component {name} has failed: {component.failure}")
            return component
        if name and (component or endpoint in self._bases) and name not in {endpoint, *self._bases.get(endpoint, ())}:
            raise Invalid(f"Inference component {name} not found on the endpoint {endpoint}.")
        return None

    async def load(self, component: Component) -> None:
        """Put a component into service, or note why it has failed."""
        self.components[component.name] = component
        self._bases.setdefault(component.endpoint, set()).add(component.base)
        component.modified = time.time()
        component.folder = self._folder / uuid.uuid4().hex
        try:
            archive = self._objects.path(component.artifact_url)
            await asyncio.to_thread(_unpack, archive, component.folder)
            if not await self._register(component):  # it is left from a `mainstay local` that was killed
                await self._unregister(component)
                await self._register(component, may_exist=False)
            component.failure = None
        except FileNotFoundError:
            component.failure = f"{component.artifact_url} has not been uploaded to this `mainstay local`."
        except (tarfile.TarError, OSError, EOFError) as error:
            component.failure = f"{component.artifact_url} cannot be unpacked: {error}"
        except ModelError as error:
            component.failure = str(error)

    async def unload(self, component: Component) -> None:
        if not component.failure:
            try:
                await self._unregister(component)
            except ModelError as error:
                print(f"{component.name} could not be unregistered: {error}", file=sys.stderr)
        if component.folder:
            shutil.rmtree(component.folder, ignore_errors=True)

    async def restore(self) -> None:
        """Register the adapters that the server lacks, as SageMaker does for a new container."""
        async with self.lock:
            for component in [each for each in self.components.values() if not each.failure]:
                try:
                    await self._register(component)
                except ModelError as error:
                    print(f"{component.name} could not be registered again: {error}", file=sys.stderr)

    async def watch(self) -> None:
        """Restore the adapters whenever the server comes back."""
        was_ready = True
        while True:
            await asyncio.sleep(PING_EVERY_SECONDS)
            is_ready = not self.components or await self._target.is_ready()
            if is_ready and not was_ready:
                await self.restore()
            was_ready = is_ready

    async def close(self) -> None:
        async with self.lock:
            for component in self.components.values():
                await self.unload(component)

    async def _register(self, component: Component, may_exist: bool = True) -> bool:
        """Register a component, and return False if the server has its name already."""
        path = f"/adapters?{urlencode({'name': component.name, 'src': component.folder})}"
        try:
            async with self._target.post(path, {ALIAS: component.name}, b"", REGISTER_SECONDS):
                return True
        except ModelError as error:
            if may_exist and error.original_status == 409:
                return False
            raise

    async def _unregister(self, component: Component) -> None:
        path = f"/adapters/{quote(component.name)}"
        async with self._target.post(path, {ALIAS: component.name}, b"", REGISTER_SECONDS, method="DELETE"):
            pass


def _unpack(archive: Path, folder: Path) -> None:
    """Unpack the plain files at an archive's root, which is where SageMaker wants an adapter's."""
    with tarfile.open(archive, "r:gz") as members:
        folder.mkdir()
        for member in members:
            path = PurePosixPath(member.name)
            is_at_root = len(path.parts) == 1 and path.name not in ("", "..")
            if member.isfile() and is_at_root and (content := members.extractfile(member)):
                with (folder / path).open("wb") as file:
                    shutil.copyfileobj(content, file)
