"""Runs the user's commands. Each is imported only when it is run, because `mainstay serve` imports this too."""

import argparse
import importlib
import os
import sys
from typing import NoReturn

from mainstay.infra.errors import CommandError

COMMANDS = {
    "deploy": "create a SageMaker endpoint, or update it",
    "rollback": "return an endpoint to the release before",
    "adapter": "add, list or remove the LoRA adapters of an endpoint",
    "invoke": "send a prompt to an endpoint, and show the answer and its timings",
    "token": "print a bearer token, for calling an endpoint with the openai SDK",
    "list": "list the endpoints in a region",
    "status": "show an endpoint's state, release, scaling and alarms",
    "logs": "print an endpoint's log",
    "incidents": "list the failures of an endpoint's engines and other processes, from its log",
    "delete": "remove an endpoint and all else that deploy made for it",
    "batch": "answer a file of requests, in a batch transform job or at a server's URL",
    "local": "put the SageMaker runtime API in front of a running server",
    "bench": "put load on a server or an endpoint, and measure its speed",
}
_MODULES = {name: f"mainstay.infra.{name}.command" for name in ("batch", "bench", "local")}
_CHANGE_THE_ACCOUNT = ("deploy", "rollback", "adapter", "delete")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see `{self.prog} --help`)")


def main(argv: list[str]) -> int:
    """Run the command that `argv` starts with. Returns 1 for a failure, 2 for bad usage and 130 after Ctrl-C."""
    from mainstay.infra import console
    from mainstay.infra.aws.errors import explained

    name, *rest = argv
    command = importlib.import_module(_MODULES.get(name, f"mainstay.infra.commands.{name}"))
    parser = _Parser(prog=f"mainstay {name}", description=f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}.")
    parser.allow_abbrev = False
    command.add_arguments(parser)
    status = 2
    try:
        arguments, unknown = parser.parse_known_intermixed_args(rest)  # or a prompt could not follow a flag
        if unknown:  # named without their values, which may be secrets
            flags = " ".join(word.partition("=")[0] for word in unknown if word.startswith("-"))
            parser.error(f"unrecognized arguments: {flags or 'a value with no flag'}")
        status = 1
        with explained():
            return int(command.run(arguments))
    except KeyboardInterrupt:
        status = 130
        advice = ". AWS goes on with what it has begun; run the same command again to finish"
        error = CommandError(f"interrupted{advice}" if name in _CHANGE_THE_ACCOUNT else "interrupted")
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except CommandError as caught:
        error = caught
    console.say(f"mainstay {name}: {error}")
    if error.log:
        console.say("\n".join(["The container's last log lines:", *(f"  {line}" for line in error.log)]))
    if "--json" in rest:
        console.show_json({"error": str(error), "log": error.log})
    return status
