import pytest

from mainstay.container.config.arguments import parse
from mainstay.engine.protocol.errors import StartError


def settings(**environment):
    return parse([], {"MODEL_ID": "owner/base"} | environment)[0]


def test_every_form_of_an_entry():
    text = "a/b, c/d@v2 ,e=/data/my folder,f = g/h @ main,i=s3://bucket/run=3/,,a/b,"
    assert settings(LORA_ADAPTERS=text).lora_adapters == (
        ("a/b", "a/b", None),
        ("c/d", "c/d", "v2"),
        ("e", "/data/my folder", None),
        ("f", "g/h", "main"),
        ("i", "s3://bucket/run=3/", None),
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a=", "entries such as"),
        ("=b", "entries such as"),
        ("a@", "entries such as"),
        ("a\nb", "entries such as"),
        ("a=b,a=c", "the name a to only one adapter"),
        ("tgi=b", "stands for the base model"),
        ("owner/base", "the model's own name"),
    ],
)
def test_what_is_refused(text, words):
    with pytest.raises(StartError, match=words):
        settings(LORA_ADAPTERS=text)


@pytest.mark.parametrize(
    ("environment", "is_on"),
    [
        ({}, False),
        ({"LORA_ADAPTERS": "a/b"}, False),
        ({"API_KEY": "k"}, True),
        ({"API_KEY": "k", "MAINSTAY_ADAPTER_ROUTES": "false"}, False),
        ({"MAINSTAY_ADAPTER_ROUTES": "true"}, True),
    ],
)
def test_the_routes_are_off_unless_there_is_a_key_or_a_setting(environment, is_on):
    assert settings(**environment).has_adapter_routes is is_on


def test_folders_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert settings(MAINSTAY_ADAPTER_FOLDERS="a, /b/,").adapter_folders == (f"{tmp_path}/a", "/b")
