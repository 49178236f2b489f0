"""`mainstay token`, checked by signing again as AWS's Signature Version 4 prescribes."""

import base64
import hashlib
import hmac
import json
from urllib.parse import parse_qsl, quote, urlencode

from mainstay.infra import cli


def signature(query, secret):
    canonical_query = urlencode(sorted(query.items()), quote_via=quote)
    empty_body = hashlib.sha256().hexdigest()
    canonical = f"POST\n/\n{canonical_query}\nhost:sagemaker.amazonaws.com\n\nhost\n{empty_body}"
    scope = query["X-Amz-Credential"].split("/")[1:]
    text = ["AWS4-HMAC-SHA256", query["X-Amz-Date"], "/".join(scope), hashlib.sha256(canonical.encode()).hexdigest()]
    key = f"AWS4{secret}".encode()
    for part in (*scope, "\n".join(text)):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def test_the_token_is_a_presigned_call(monkeypatch, capsys):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a/session+token=")
    assert cli.main(["token", "--region", "eu-west-1", "--seconds", "90"]) == 0
    [token] = capsys.readouterr().out.splitlines()
    assert token.startswith("sagemaker-api-key-")
    url, _, query = base64.b64decode(token.removeprefix("sagemaker-api-key-")).decode().partition("?")
    assert (url, query.endswith("&Version=1")) == ("sagemaker.amazonaws.com/", True)
    query = dict(parse_qsl(query.removesuffix("&Version=1")))
    assert query.pop("X-Amz-Signature") == signature(query, "testing")
    assert query["X-Amz-Credential"].endswith("/eu-west-1/sagemaker/aws4_request")
    given = (query["Action"], query["X-Amz-Expires"], query["X-Amz-Security-Token"])
    assert given == ("CallWithBearerToken", "90", "a/session+token=")


def test_with_a_name_it_gives_the_base_url(monkeypatch, capsys):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # no call is made
    assert cli.main(["token", "chat", "--component", "french", "--json"]) == 0
    wanted = "https://runtime.sagemaker.us-east-1.amazonaws.com/endpoints/chat/inference-components/french/openai/v1"
    assert json.loads(capsys.readouterr().out)["base_url"] == wanted


def test_without_credentials_there_is_one_line(monkeypatch, capsys):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert cli.main(["token"]) == 1
    out, said = capsys.readouterr()
    assert (out, len(said.splitlines()), "credentials" in said) == ("", 1, True)


def test_a_component_alone_is_refused_since_it_would_not_narrow_the_token(capsys):
    assert cli.main(["token", "--component", "french"]) == 1
    out, said = capsys.readouterr()
    assert (out, "goes with the endpoint's name" in said) == ("", True)
