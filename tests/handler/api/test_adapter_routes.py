"""Who may call `/adapters`, and whom they tell. The rest is tested in `tests/handler/adapters/test_served.py`."""

import pytest
from msgspec import structs

from mainstay.engine.protocol.adapter import CONFIG_FILE, WEIGHT_FILES
from mainstay.handler.adapters import proving
from mainstay.handler.protocol.adapter_registry import SetLimit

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


@pytest.fixture
def with_a_pinned_adapter(app_client, monkeypatch, tmp_path):
    """A client, its worker's state, and whether the adapter was pinned in each proof that the engine got."""
    client, pins = app_client(), []
    state = client.application.view_functions["GET /adapters"].args[0]
    settings = structs.replace(state.settings, adapter_routes=True, adapter_folders=(str(tmp_path),))
    monkeypatch.setattr(state, "settings", settings)
    monkeypatch.setattr(proving, "failure_of", lambda adapter, *_: pins.append(adapter.pinned))
    for name in (CONFIG_FILE, WEIGHT_FILES[0]):
        (tmp_path / name).write_text("{}")
    with state.adapters._current(after=SetLimit(1 << 20)):
        pass
    assert client.post(f"/adapters?name=a&src={tmp_path}&pin=true").status_code == 200
    yield client, state, pins
    client.delete("/adapters/a")


@pytest.mark.parametrize(
    ("method", "path"),
    [("DELETE", ""), ("POST", "/update?pin=false"), ("POST", "/update?pin=false&preload=false")],
)
def test_the_engine_is_told_when_a_pin_ends(with_a_pinned_adapter, method, path):
    client, _, pins = with_a_pinned_adapter
    assert client.open(f"/adapters/a{path}", method=method).status_code == 200
    assert pins == [True, False]


def test_the_line_for_a_worker_s_death_names_the_adapter(with_a_pinned_adapter):
    client, state, _ = with_a_pinned_adapter
    body = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
    assert client.post("/generate", json=body, headers={"X-Amzn-SageMaker-Adapter-Identifier": "a"}).status_code == 200
    _, line = state.supervision.open_request.call_args.args
    assert line["adapter"] == "a"
