"""The commands that run on the user's machine. `mainstay serve` imports this too, so each loads only when it is run."""

import argparse
import importlib
import os
import sys
from typing import NoReturn

from mainstay.infra.errors import CommandError

COMMANDS = {
    "deploy": "create a SageMaker endpoint, or update it",
    "rollback": "return an endpoint to the release before",
    "invoke": "send a prompt to an endpoint, and show the answer and its timings",
    "status": "show an endpoint's state, release, scaling and alarms",
    "logs": "print an endpoint's log",
    "incidents": "list the failures of an endpoint's engines and other processes, from its log",
    "delete": "remove an endpoint and all else that deploy made for it",
    "local": "put the SageMaker runtime API in front of a running server",
    "bench": "put load on a server or an endpoint, and measure its speed",
}
_MODULES = {"local": "mainstay.infra.local.command", "bench": "mainstay.infra.bench.command"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see `{self.prog} --help`)")


def main(argv: list[str]) -> int:
    """`argv` starts with the command's name. The status is 1 for a failure, 2 for bad usage and 130 after Ctrl-C."""
    from mainstay.infra import console
    from mainstay.infra.aws.errors import explained

    name, *rest = argv
    command = importlib.import_module(_MODULES.get(name, f"mainstay.infra.commands.{name}"))
    parser = _Parser(prog=f"mainstay {name}", description=f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}.")
    parser.allow_abbrev = False
    command.add_arguments(parser)
    status = 2
    try:
        arguments, strange = parser.parse_known_intermixed_args(rest)  # or a prompt could not follow a flag
        if strange:  # named without their values, which may be secrets
            flags = " ".join(each.partition("=")[0] for each in strange if each.startswith("-"))
            parser.error(f"unrecognized arguments: {flags or 'a value with no flag'}")
        status = 1
        with explained():
            return int(command.run(arguments))
    except KeyboardInterrupt:
        problem, status = CommandError("interrupted"), 130
        if name in ("deploy", "rollback", "delete"):
            problem = CommandError(
                "interrupted. AWS goes on with what it has begun; run the same command again to finish"
            )
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except CommandError as caught:
        problem = caught
    console.say(f"mainstay {name}: {problem}")
    if problem.log:
        console.say("\n".join(["The container's last log lines:", *(f"  {line}" for line in problem.log)]))
    if "--json" in rest:
        console.show_json({"error": str(problem), "log": problem.log})
    return status
