"""A round of calls through the running server and the SDK, for the families whose turns are least like the others'."""

import json

import jsonschema
import pytest

from tests.engine.checkpoints import save_tiny
from tests.handler.tools.families import FAMILIES, write
from tests.handler.tools.schemas import TIDE
from tests.handler.tools.test_families import ASK, CALLS, TOOLS, thought_of, tokenizer_of
from tests.handler.tools.test_served import both_ways, summary
from tests.healing.conftest import faulty  # noqa: F401
from tests.healing.faulty import SCRIPTED


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4"])
def test_a_round_of_calls(faulty, tmp_path, name):  # noqa: F811
    family = FAMILIES[name]
    tokenizer = tokenizer_of(family)
    folder = save_tiny(tmp_path, vocab_size=len(tokenizer), max_position_embeddings=8192, eos_token_id=256)
    tokenizer.save_pretrained(folder)
    thought, reasoning = thought_of(family)
    request = {"messages": ASK, "tools": TOOLS, "reasoning_effort": "high"}

    def saying(text, **more):
        server.script.write_text(" ".join(map(str, tokenizer.encode(text + 50 * "?"))))
        return both_ways(server, seed=SCRIPTED, **request | more).choices[0]

    with faulty("--model-id", str(folder), MAINSTAY_HANG_SECONDS="10") as server:
        assert server.call("/info").json["tool_format"] == family.format
        turn = thought + write(family.format, CALLS) + family.end_of_calls
        called = saying(turn)
        assert summary(called) == (reasoning or None, None, [(n, json.dumps(a)) for n, a in CALLS], "tool_calls")
        assert summary(saying(turn, stop="007"))[3] == "length"

        results = [{"role": "tool", "tool_call_id": call.id, "content": "noon"} for call in called.message.tool_calls]
        messages = [*ASK, called.message.model_dump(), *results]
        answer = saying(thought + family.answer % "At noon." + family.end_of_answer, messages=messages)
        assert summary(answer) == (reasoning or None, "At noon.", [], "stop")

        # The random model writes this call, and is kept from a thought that it would never end.
        no_thought = {tokenizer.encode("a")[0]: -100}
        forced = both_ways(server, **request | {"reasoning_effort": "none"}, tool_choice="tide", logit_bias=no_thought)
        _, content, [(_, arguments)], reason = summary(forced.choices[0])
        assert (content, reason) == (None, "stop")
        jsonschema.validate(json.loads(arguments), TIDE)
