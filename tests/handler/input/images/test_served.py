"""Bodies with images, at the real server."""

import json

from mainstay.infra.local.rules import Limits
from tests.handler.input.images.files import data_url, picture, saved


def test_the_largest_body_that_sagemaker_passes_is_served(front):
    body = json.dumps({"inputs": "a", "parameters": {"max_new_tokens": 1}}).encode()
    largest = body.ljust(Limits().payload_bytes)
    assert [front.call("/invocations", each).status for each in (largest, largest + b" ")] == [200, 413]


def test_a_model_for_text_refuses_an_image_and_logs_none_of_it(front):
    url = data_url(saved(picture()))
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
    reply = front.call("/v1/chat/completions", body)
    line = front.line_of(reply.headers["x-request-id"])
    assert (reply.status, "served without images" in reply.json["error"]["message"]) == (400, True)
    assert "base64" not in f"{line} {reply.json}"
