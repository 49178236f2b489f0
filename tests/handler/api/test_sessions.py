"""Sessions as the container sees them. tests/infra/local/test_sessions.py has them through boto3."""

from mainstay.handler.api.sessions import SESSION_ID

OPEN = {"requestType": "NEW_SESSION"}
NEW_SESSION_ID = "X-Amzn-SageMaker-New-Session-Id"


def test_the_body_alone_opens_one(app_client):
    reply = app_client().post("/invocations", json=OPEN)
    assert reply.status_code == 200
    assert reply.headers[NEW_SESSION_ID].startswith(f"{reply.json['session_id']}; Expires=")


def test_a_refused_call_opens_none(app_client):
    client = app_client(api_key="key")
    asks = {SESSION_ID: "NEW_SESSION"}
    replies = [
        client.post("/invocations", json=OPEN),
        client.post("/invocations", json=OPEN, headers=asks),
        client.post("/invocations", json={"requestType": "CLOSE"}, headers={SESSION_ID: "mine"}),
        client.post("/invocations", json={"inputs": ""}, headers=asks | {"Authorization": "Bearer key"}),
    ]
    assert [reply.status_code for reply in replies] == [401, 401, 401, 422]
    assert not any("Session" in name for reply in replies for name, _ in reply.headers)
