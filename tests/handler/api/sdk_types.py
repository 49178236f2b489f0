"""Holds replies and events to the SDKs' own types, and joins a stream as its SDK does."""

import json

import anthropic.types
import pydantic
from anthropic.lib.streaming._messages import accumulate_event
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent

# What is sent beyond the types: our timings and error types, and fields that OpenAI's server or earlier SDKs have.
EXTRAS = {
    "timings": None,
    "error_type": None,
    "error": "ResponseErrorEvent",
    "bytes": "Logprob",
    "name": "ResponseFunctionCallArgumentsDoneEvent",
    "status": "ResponseCustomToolCall",
}


def by_type(union):
    """The members of a union of events, by their `type`. Pydantic takes seconds to build the whole union."""
    members = union.__args__[0].__args__
    return {name: member for member in members for name in member.model_fields["type"].annotation.__args__}


RESPONSE_EVENTS = by_type(ResponseStreamEvent)
MESSAGE_EVENTS = by_type(anthropic.types.RawMessageStreamEvent)


def strictly(model, value):
    """Return the value as the SDK's model, with no coercion and no field that the SDK does not know."""
    parsed = model.model_validate_json(json.dumps(value), strict=True)
    _check_extras(parsed)
    return parsed


def _check_extras(value):
    if isinstance(value, list):
        for item in value:
            _check_extras(item)
    elif isinstance(value, pydantic.BaseModel):
        owner = type(value).__name__
        assert all(key in EXTRAS and owner.startswith(EXTRAS[key] or "") for key in value.model_extra or ()), value
        _check_extras(list(vars(value).values()))


def joined_response(events):
    """Return the last response of a stream, once its items are seen to be what the deltas make."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    accumulator = ResponseStreamState(input_tools=omit, text_format=omit)
    texts, logprobs, done = [], [], []
    for event in events:
        accumulator.handle_event(strictly(RESPONSE_EVENTS[event["type"]], event))
        if event["type"] == "response.output_item.added":
            assert event["output_index"] == len(texts) == len(done)
            item_id = event["item"]["id"]
            texts.append("")
            logprobs.append([])
        elif event["type"] == "response.output_item.done":
            done.append(event["item"])
        elif "item_id" in event:
            assert (event["item_id"], event["output_index"]) == (item_id, len(done))
            texts[-1] += event.get("delta", "")
            logprobs[-1] += event.get("logprobs", []) if "delta" in event else []
            assert event["type"].endswith((".delta", ".added")) or text_of(event.get("part", event)) == texts[-1]
    response = next(event["response"] for event in reversed(events) if "response" in event)
    assert texts == list(map(text_of, response["output"]))
    assert logprobs == [item["content"][0]["logprobs"] if "role" in item else [] for item in response["output"]]
    assert done == response["output"][: -1 if response["status"] == "failed" else None]
    strictly(Response, response)
    return response


def text_of(item):
    [part] = item.get("content") or item.get("summary") or [item]
    return next(part[key] for key in ("text", "arguments", "input") if key in part)


def joined_message(events):
    """Return the message that the SDK makes of a stream, once the events are seen to be in order."""
    snapshot, buffers, is_open = None, {}, False
    events = [event for event in events if event["type"] != "ping"]
    for event in events:
        parsed = strictly(MESSAGE_EVENTS[event["type"]], event)
        snapshot = accumulate_event(event=parsed, current_snapshot=snapshot, json_bufs=buffers)
        assert is_open == (event["type"] in ("content_block_delta", "content_block_stop"))
        assert event.get("index", len(snapshot.content) - 1) == len(snapshot.content) - 1
        is_open = event["type"] in ("content_block_start", "content_block_delta")
    assert [event["type"] for event in events[-2:]] == ["message_delta", "message_stop"]
    message = snapshot.to_dict(warnings=False)
    message.pop("stop_details", None)
    strictly(anthropic.types.Message, message)
    return message
