"""The `mainstay` command. Each command's code is imported when it is chosen, since most installs have no torch."""

import argparse
import os
import sys
from collections.abc import Sequence

from mainstay import VERSION, installation
from mainstay.infra import cli as infra_cli

# -P, or a folder named `mainstay` in the working directory would be imported in place of the install.
CHILD_COMMAND = (sys.executable, "-P", "-m", "mainstay.container.processes")
COMMANDS = {"serve": "serve a model", "quantize": "make a 4-bit AWQ checkpoint"}
_HELP_AND_VERSION = ("-h", "--help", "-V", "--version")


def main(child_command: Sequence[str] = CHILD_COMMAND) -> int:
    argv = sys.argv[1:]
    if argv[:1] == ["serve"]:
        return _serve(argv[1:], child_command)
    if argv[:1] == ["quantize"]:
        return _quantize(argv[1:])
    if argv and argv[0] in infra_cli.COMMANDS:
        return infra_cli.main(argv)
    parser = argparse.ArgumentParser("mainstay", description="An LLM endpoint that heals itself.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"mainstay {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in {**COMMANDS, **infra_cli.COMMANDS}.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(argv[:1])  # what is left is the help, the version or a mistake, and each of them exits
    return 2


def _lacks_extras(command: str, *extras: str) -> bool:
    """Return whether a package of these extras is missing, and if so print how to install it."""
    if missing := [name for extra in extras for name in installation.missing_packages(extra)]:
        advice = installation.install_hint(command)
        if "torch" in missing and sys.platform == "linux":
            advice += ". With no GPU, install torch's CPU build first, or this takes its CUDA build of several GB"
        print(f"mainstay {command} needs the `{command}` extra ({', '.join(missing)}): {advice}", file=sys.stderr)
    return bool(missing)


def _serve(argv: list[str], child_command: Sequence[str]) -> int:
    if questions := [word for word in argv if word in _HELP_AND_VERSION]:
        from mainstay.container.config import arguments

        arguments.parse(questions, {})  # this answers and exits, on any system and without the extra
    if sys.platform != "linux":
        advice = f"on this system, run its image (see {installation.docs_page('image.md')})"
        print(f"mainstay serve runs only on Linux: {advice}", file=sys.stderr)
        return 2
    if _lacks_extras("serve", "serve"):
        return 2
    from mainstay.container import serve
    from mainstay.container.config import arguments

    arguments.drop_placeholders(os.environ)
    return serve.main(argv, child_command)


def _quantize(argv: list[str]) -> int:
    if _lacks_extras("quantize", "quantize", "serve"):
        return 2
    from mainstay.container.quantize import command

    return command.main(argv)
