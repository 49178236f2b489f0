"""The `mainstay` command on a system other than Linux."""

import subprocess
import sys

import pytest

from mainstay import VERSION
from mainstay.container import cli


def test_serve_is_refused_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr(cli, "_lacks_extras", lambda *_: pytest.fail("it went on to start"))
    monkeypatch.setattr(sys, "argv", ["mainstay", "serve"])
    monkeypatch.setattr(sys, "platform", "darwin")
    assert cli.main() == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "only on Linux" in line


@pytest.mark.parametrize(("flag", "answer"), [("--help", "--max-total-tokens"), ("-V", f"mainstay {VERSION}")])
def test_but_it_answers_questions_there_without_its_extra(monkeypatch, capsys, flag, answer):
    monkeypatch.setattr(cli, "_lacks_extras", lambda *_: True)
    monkeypatch.setattr(sys, "argv", ["mainstay", "serve", "--model-id", "m", flag])
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert answer in capsys.readouterr().out


def test_no_other_command_imports_the_linux_calls():
    script = """
import contextlib, sys
sys.modules["mainstay.container.linux"] = None
from mainstay.container import cli
for name in [*cli.infra_cli.COMMANDS, "quantize", "serve"]:
    sys.argv = ["mainstay", name, "--help"]
    with contextlib.suppress(SystemExit):
        cli.main()
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
