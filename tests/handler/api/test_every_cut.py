"""In each dialect, the streamed events join to the unstreamed reply, wherever the tokens' edges fall.

The model has a token for each stretch of the text's bytes, so an edge may fall inside a marker or a character.
"""

import random
from itertools import pairwise

import pytest
import tokenizers
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mainstay.handler.api.anthropic.messages import Messages
from mainstay.handler.api.openai.responses.dialect import Responses
from tests.handler.api.replies import reply_and_events
from tests.handler.api.sdk_types import joined_message, joined_response, text_of
from tests.handler.input_pipeline import InputPipeline

TEMPLATE = "{{ tools | tojson }} <tool_call>{% for m in messages %}{{ m.content }}{% endfor %}<think>\n{# </think> #}"
ARGUMENTS = '{"a": "é\\n"}'
CALL = f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'
TEXT = f"Hm 🦊\n</think>\n\nA <b>.\n{CALL}\n{CALL}\nEnd STO STOP no"
BYTES = TEXT.encode()
ALPHABET = bytes_to_unicode()
LONGEST = 12
ASK = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
BEFORE_THE_STOP = TEXT.partition("STOP")[0]
BLOCKS = ["Hm 🦊", "A <b>.", ARGUMENTS, ARGUMENTS, "\nEnd STO"]


def spelled(data):
    return "".join(ALPHABET[byte] for byte in data)


@pytest.fixture(scope="module")
def vocabulary():
    stretches = {BYTES[start : start + size] for start in range(len(BYTES)) for size in range(2, LONGEST + 1)}
    pieces = [bytes([byte]) for byte in range(256)] + sorted(piece for piece in stretches if len(piece) > 1)
    return {piece: id for id, piece in enumerate(pieces)}


@pytest.fixture(scope="module")
def pipeline(vocabulary):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({spelled(piece): id for piece, id in vocabulary.items()}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return InputPipeline(TokenizersBackend(tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE))


@pytest.fixture
def cuts(vocabulary, seeds):
    """Each size of token at each offset, of which the quick run takes the smallest and largest; then random sizes."""
    sizes = range(1, LONGEST + 1) if len(seeds) > 300 else (1, 2, LONGEST)
    edges = [range(offset, len(BYTES), size) for size in sizes for offset in range(size)]
    for seed in seeds[: len(seeds) // 30]:
        generator = random.Random(seed)
        edges.append([*range(0, len(BYTES), LONGEST), *generator.sample(range(len(BYTES)), 40)])
    return [[vocabulary[BYTES[a:b]] for a, b in pairwise(sorted({0, *each, len(BYTES)}))] for each in edges]


def test_responses(pipeline, cuts):
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    body = {"input": ASK, "tools": tools, "stop": "STOP", "include": ["message.output_text.logprobs"]}
    for ids in cuts:
        reply, events = reply_and_events(pipeline, body, ids, dialect=Responses)
        untimed = {"created_at": 0, "completed_at": 0}
        assert joined_response(events) | untimed == reply | untimed
        assert (list(map(text_of, reply["output"])), reply["status"]) == (BLOCKS, "completed")
        for [part] in (item["content"] for item in reply["output"] if item["type"] == "message"):
            assert bytes(byte for token in part["logprobs"] for byte in token["bytes"]).decode() == part["text"]


def test_messages(pipeline, cuts):
    body = {"messages": ASK, "tools": [{"name": "f", "input_schema": SCHEMA}], "stop_sequences": ["STOP"]}
    for ids in cuts:
        reply, events = reply_and_events(pipeline, body, ids, dialect=Messages)
        assert joined_message(events) == reply
        values = [block.get("thinking") or block.get("text") or block["input"] for block in reply["content"]]
        assert values == [{"a": "é\n"} if block == ARGUMENTS else block for block in BLOCKS]


def test_messages_that_a_limit_ends_at_any_byte(pipeline):
    body = {"messages": ASK, "tools": [{"name": "f", "input_schema": SCHEMA}]}
    for length in range(1, BYTES.index(b"</tool_call>")):
        reply, events = reply_and_events(pipeline, body, list(BYTES[:length]), dialect=Messages)
        assert (joined_message(events), reply["stop_reason"]) == (reply, "max_tokens")


def test_chat(pipeline, cuts):
    body = {"messages": ASK, "tools": [{"function": {"name": "f", "parameters": SCHEMA}}], "stop": "STOP"}
    for ids in cuts:
        reply, events = reply_and_events(pipeline, body, ids)
        message = reply["choices"][0]["message"]
        deltas = [event["choices"][0]["delta"] for event in events]
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        streamed = ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content")]
        streamed += ["".join(call["function"]["arguments"] for call in calls if call["index"] == n) for n in (0, 1)]
        whole = [message["reasoning"], message["content"]]
        whole += [call["function"]["arguments"] for call in message["tool_calls"]]
        assert streamed == whole == [BLOCKS[0], BLOCKS[1] + BLOCKS[4], ARGUMENTS, ARGUMENTS]


def test_completions(pipeline, cuts):
    for ids in cuts:
        reply, events = reply_and_events(pipeline, {"prompt": "Hi", "stop": "STOP"}, ids)
        assert "".join(event["choices"][0]["text"] for event in events) == reply["choices"][0]["text"]
        assert reply["choices"][0]["text"] == BEFORE_THE_STOP


def test_tgi(pipeline, cuts):
    body = {"inputs": "Hi", "parameters": {"stop": ["STOP"], "return_full_text": False}}
    for ids in cuts:
        [reply], events = reply_and_events(pipeline, body, ids)
        streamed = "".join(event["token"]["text"] for event in events)
        assert streamed == events[-1]["generated_text"] == reply["generated_text"] == BEFORE_THE_STOP + "STOP"
