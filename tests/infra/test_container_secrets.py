"""The container's side of a secret, against moto."""

import json
import uuid

import boto3
import pytest

from mainstay.container.config import secrets
from mainstay.engine.protocol.errors import StartError
from tests.infra.cloud import TOKEN


@pytest.fixture
def store(moto_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_url)
    client = boto3.Session().client("secretsmanager", "eu-west-1")  # not the default region: the ARN names it
    return lambda text: client.create_secret(Name=str(uuid.uuid4()), SecretString=text)["ARN"]


def test_the_secrets_variables_take_the_place_of_its_arn(store):
    environ = {"MAINSTAY_SECRETS_ARN": store(json.dumps({"HF_TOKEN": TOKEN})), "PORT": "80"}
    secrets.resolve(environ)
    assert environ == {"HF_TOKEN": TOKEN, "PORT": "80"}


def test_a_variable_that_is_set_wins(store):
    environ = {"MAINSTAY_SECRETS_ARN": store(json.dumps({"A": "old", "B": "old"})), "A": "new", "B": ""}
    secrets.resolve(environ)
    assert environ == {"A": "new", "B": "old"}


def test_an_empty_variable_is_an_unset_one():
    environ = {"MAINSTAY_SECRETS_ARN": " "}
    secrets.resolve(environ)
    assert environ == {}


def test_an_error_is_one_line_that_quotes_no_value(store):
    for arn, words in [
        (TOKEN, "must be the ARN"),
        (store(TOKEN), "must be a JSON object"),
        (store(json.dumps({"HF_TOKEN": [TOKEN]})), "must be a JSON object"),
        ("arn:aws:secretsmanager:eu-west-1:123456789012:secret:gone-abcdef", "ResourceNotFoundException"),
    ]:
        with pytest.raises(StartError, match=words) as caught:
            secrets.resolve({"MAINSTAY_SECRETS_ARN": arn})
        assert TOKEN not in str(caught.value)
        assert "\n" not in str(caught.value)
