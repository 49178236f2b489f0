"""Who may call `/adapters`. What they do is tested in `tests/handler/adapters/test_served.py`."""

import pytest
from msgspec import structs

CALLS = [
    ("POST", "/adapters?name=a&src=/opt/ml/a"),
    ("GET", "/adapters"),
    ("GET", "/adapters/a"),
    ("DELETE", "/adapters/a"),
    ("POST", "/adapters/a/update"),
]


@pytest.mark.parametrize(("method", "path"), CALLS)
def test_they_are_off_by_default(app_client, method, path):
    reply = app_client().open(path, method=method)
    assert (reply.status_code, "MAINSTAY_ADAPTER_ROUTES" in reply.json["error"]) == (400, True)


def test_while_they_are_off_they_are_not_described(app_client):
    assert not [path for path in app_client().get("/openapi.json").json["paths"] if "adapters" in path]


@pytest.mark.parametrize(("method", "path"), CALLS)
def test_with_an_api_key_each_needs_it(app_client, monkeypatch, method, path):
    client = app_client()
    state = client.application.view_functions["GET /adapters"].args[0]
    monkeypatch.setattr(state, "settings", structs.replace(state.settings, api_key="key", adapter_routes=True))
    assert client.open(path, method=method).status_code == 401
    assert client.open(path, method=method, headers={"Authorization": "Bearer key"}).status_code in (200, 404, 424)
