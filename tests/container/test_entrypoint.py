"""The defaults that the image's entry point gives each call. `make image-test` runs it in the image."""

import os
import signal
import sys
import tempfile

import pytest

from mainstay.container import entrypoint, serve


@pytest.fixture
def enter(monkeypatch, tmp_path):
    def enter(*argv, **variables):
        monkeypatch.setattr(sys, "argv", ["mainstay-entrypoint", *argv])
        monkeypatch.setattr(os, "environ", variables)
        return entrypoint.main()

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(entrypoint, "DATA", tmp_path)
    monkeypatch.setattr(
        serve, "main", lambda argv, _, ignored_variables=(): (argv, os.environ, list(ignored_variables))
    )
    return enter


@pytest.mark.parametrize(("variables", "port"), [({}, "80"), ({"PORT": " "}, "80"), ({"PORT": "3000"}, "3000")])
@pytest.mark.parametrize("argv", [[], ["--model-id", "serve"]])
def test_tgi_s_call(enter, tmp_path, argv, variables, port):
    assert enter(*argv, **variables) == (argv, {"PORT": port, "HF_HOME": str(tmp_path)}, [])


@pytest.mark.parametrize(("port", "listed"), [("", []), ("8080", []), ("80", ["PORT"])])
def test_sagemaker_s_call(enter, port, listed):
    wanted = {"HF_HOME": f"{tempfile.gettempdir()}/huggingface", "MAINSTAY_BEHIND_SAGEMAKER": "true"}
    assert enter("serve", "-e", PORT=port, HF_HOME="", HF_HUB_CACHE="") == (["-e"], wanted, listed)


def test_what_stands_in_for_an_empty_variable_reaches_no_library(enter):
    names = ("HF_HOME", "HF_ENDPOINT", "MAINSTAY_BEHIND_SAGEMAKER", "MAINSTAY_SECRETS_ARN")
    assert enter("serve", **dict.fromkeys(names, "__MAEVE_EMPTY_STRING_PLACEHOLDER__")) == enter("serve")


@pytest.mark.parametrize("model", ["models--a--b", "hub/models--a--b"])
def test_a_cache_is_used_in_either_call_unless_another_is_named(enter, tmp_path, model):
    (tmp_path / model).mkdir(parents=True)
    assert enter("serve")[1]["HF_HOME"] == str(tmp_path)
    assert enter("serve", HF_HOME="/mine")[1]["HF_HOME"] == "/mine"


def test_any_other_word_is_a_command(enter, capsys):
    with pytest.raises(SystemExit):
        enter("sevre")
    assert "invalid choice: 'sevre'" in capsys.readouterr().err
