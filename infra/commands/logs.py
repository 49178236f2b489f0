"""`mainstay logs`: prints or follows the containers' log, from CloudWatch."""

import argparse
import time

from mainstay.infra import console
from mainstay.infra.aws import container_log
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import options

POLL_SECONDS = 2.0
# Lines reach CloudWatch late and out of order, so each poll looks this far behind the last.
LATE_SECONDS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    parser.add_argument("--since", type=options.moment, default="15m", help="an age or a UTC time. Default: 15m")
    parser.add_argument("--follow", "-f", action="store_true", help="go on printing new lines")
    parser.add_argument(
        "--filter", default="", metavar="PATTERN", help="""CloudWatch's, such as '{ $.status >= 500 }'"""
    )


def run(arguments: argparse.Namespace) -> int:
    aws = Aws(arguments.profile, arguments.region)
    groups = container_log.groups(aws, arguments.name)
    since = arguments.since
    seen: set[tuple[str, str]] = set()
    printed = False
    while True:
        next_since = max(since, time.time() - LATE_SECONDS)
        recent = set()
        for line in container_log.search(aws, groups, since, arguments.filter):
            if line.milliseconds >= int(next_since * 1000):
                recent.add((line.stream, line.id))
            if (line.stream, line.id) in seen:
                continue
            printed = True
            if arguments.json:
                console.show_json({"timestamp": line.time, **line.record, "instance": line.instance})
            else:
                console.show(line.as_text())
        if not arguments.follow:
            if not printed:
                console.say("No lines in that time; --since looks further back.")
            return 0
        since = next_since
        seen = recent
        time.sleep(POLL_SECONDS)
