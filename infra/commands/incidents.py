"""`mainstay incidents`. SageMaker does not forward `/status`, but each incident is in the log too."""

import argparse

from mainstay.infra import console
from mainstay.infra.aws import container_log
from mainstay.infra.aws.container_log import Line
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import options
from mainstay.infra.planning.spec import Json

_PATTERN = '{ ($.message = "Incident") || ($.message = "Giving up*") }'
_FOR_CLOUDWATCH = ("_aws", "EndpointName", "EngineRestarts", "ProcessIncidents", "Release")
_NOT_OF_THE_INCIDENT = ("level", "message", "target", "timestamp", *_FOR_CLOUDWATCH)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    parser.add_argument("--since", type=options.moment, default="24h", help="an age or a UTC time. Default: 24h")
    parser.add_argument("--stacks", action="store_true", help="show where each process was")


def run(arguments: argparse.Namespace) -> int:
    aws = Aws(arguments.profile, arguments.region)
    lines = container_log.search(aws, container_log.groups(aws, arguments.name), arguments.since, _PATTERN)
    incidents = [incident for line in lines if (incident := _incident(line))]
    if arguments.json:
        console.show_json(incidents)
    elif not incidents:
        console.show("No incidents in that time; --since looks further back.")
    else:
        header = ("DETECTED", "INSTANCE", "PROCESS", "CAUSE", "PHASE", "LASTED", "REQUESTS", "BLAMED", "DETAIL")
        first, *rows = console.table([header, *map(_row, incidents)]).split("\n")
        console.show(first)
        for row, incident in zip(rows, incidents, strict=True):
            console.show(row)
            if arguments.stacks and incident.get("stacks"):
                console.show("\n".join(f"    {line}" for line in incident["stacks"].splitlines()))
    return 0


def _incident(line: Line) -> Json | None:
    record = line.record
    origin = {"detected_at": line.time, "instance": line.instance, "release": record.get("Release")}
    if record["message"] == "Incident":
        return origin | {name: value for name, value in record.items() if name not in _NOT_OF_THE_INCIDENT}
    if str(record["message"]).startswith("Giving up"):
        return origin | {"cause": "gave up", "detail": record["message"].removeprefix("Giving up: ")}
    return None


def _row(incident: Json) -> tuple[str, ...]:
    duration = incident.get("duration_ms")
    cells = (
        incident["detected_at"][:19] + "Z",
        incident["instance"],
        incident.get("process", "-"),
        incident.get("cause", "-"),
        incident.get("phase", "-"),
        "not healed" if duration is None else f"{duration / 1000:.1f} s",
        len(incident.get("requests", [])),
        ",".join(incident.get("blamed", [])) or "-",
        incident.get("detail", ""),
    )
    return tuple(" ".join(str(cell).split()) for cell in cells)
