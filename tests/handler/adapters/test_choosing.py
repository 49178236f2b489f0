import pytest

from mainstay.handler.adapters.choosing import IDENTIFIER_HEADER, choose
from mainstay.handler.errors import RequestError

PUBLIC = ["legal", "owner/sql"]
HEADER = {IDENTIFIER_HEADER: "private"}


@pytest.mark.parametrize(
    ("headers", "body", "public", "chosen"),
    [
        ({}, {}, PUBLIC, None),
        ({}, {"model": "legal"}, PUBLIC, "legal"),
        ({}, {"adapter_id": "owner/sql", "model": "tgi"}, PUBLIC, "owner/sql"),
        ({}, {"parameters": {"adapter_id": "legal"}, "model": "legal"}, PUBLIC, "legal"),
        ({}, {"parameters": {"adapter_id": None}, "adapter_id": "", "model": ""}, PUBLIC, None),
        ({}, {"parameters": {"adapter_id": "__base_model__"}, "model": "owner/base"}, PUBLIC, None),
        ({}, {"parameters": [], "model": None}, PUBLIC, None),
        ({}, {"model": "private"}, [], None),
        ({}, {"adapters": "legal"}, PUBLIC, "legal"),
        ({}, {"adapters": ["legal"]}, PUBLIC, "legal"),
        ({}, {"adapters": [""]}, [], None),
        (HEADER, {"model": "legal"}, PUBLIC, "private"),
        (HEADER, {"model": "gpt-4"}, PUBLIC, "private"),
        ({IDENTIFIER_HEADER: ""}, {"model": "legal"}, PUBLIC, "legal"),
    ],
)
def test_what_is_chosen(headers, body, public, chosen):
    assert choose(headers, body, public, "owner/base") == chosen


@pytest.mark.parametrize(
    ("headers", "body", "public", "status", "words"),
    [
        (
            {},
            {"model": "private"},
            PUBLIC,
            404,
            "`model` must be 'owner/base' or an adapter from LORA_ADAPTERS (legal,",
        ),
        ({}, {"model": ["legal"]}, PUBLIC, 404, "Given: ['legal']"),
        ({}, {"parameters": {"adapter_id": "private"}}, PUBLIC, 422, "`parameters.adapter_id` names no adapter"),
        ({}, {"adapter_id": "legal"}, [], 422, "LORA_ADAPTERS, which is not set"),
        ({}, {"adapters": ["legal", "owner/sql"]}, PUBLIC, 422, "`adapters` names no adapter"),
        ({}, {"adapter_id": 0}, PUBLIC, 422, "Given: 0"),
        ({}, {"adapter_id": "legal", "model": "owner/sql"}, PUBLIC, 422, "`adapter_id` and `model` name different"),
        (HEADER, {"adapter_id": "legal"}, PUBLIC, 422, "Adapter-Identifier` name different adapters"),
    ],
)
def test_what_is_refused(headers, body, public, status, words):
    with pytest.raises(RequestError) as raised:
        choose(headers, body, public, "owner/base")
    assert (raised.value.status, words in str(raised.value)) == (status, True), raised.value
