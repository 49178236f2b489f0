"""gunicorn. All is imported before it forks, so workers share that memory and a new one starts at once."""

from dataclasses import asdict

import msgspec

from container import cloudwatch, linux
from container.children.launch import Launch
from handler import server
from handler.settings import HandlerSettings
from handler.status import RunFolder


def count_workers(cores: int) -> int:
    """Two, so that one answers while the other is replaced. Each holds a tokenizer, and eight outrun any engine."""
    return min(max(cores // 2, 2), 8)


def run(folder: RunFolder, launch: Launch) -> None:
    given = launch.settings
    cloudwatch.configure(given.cloudwatch_endpoint, given.cloudwatch_release, given.log_level)
    workers = given.validation_workers or count_workers(linux.usable_cores())
    settings = msgspec.convert(asdict(given) | {"validation_workers": workers}, HandlerSettings)
    server.serve(folder, settings, launch.http_listener, in_new_worker=linux.die_with)
