"""A real round with `tool_choice: auto`, through the openai SDK: call, result, answer. `python -m bench.tool_round`"""

import argparse
import json
from typing import Any

import openai

from bench.report import report
from bench.server import Server

_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS: Any = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "Get the current weather in a city", "parameters": _CITY},
    }
]
DEGREES = 17


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    given = parser.parse_args()
    messages: Any = [{"role": "user", "content": "What is the weather in Brest right now?"}]
    with Server("--model-id", given.model_id) as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
        with chat.stream(model="any", messages=messages, tools=TOOLS, temperature=0, max_tokens=96) as stream:
            asked = stream.get_final_completion().choices[0]
        calls = asked.message.tool_calls or []
        report(content=asked.message.content, calls=[each.function.arguments for each in calls])
        if [json.loads(each.function.arguments) for each in calls] != [{"city": "Brest"}]:
            raise SystemExit("the model did not call the tool for Brest")
        result = json.dumps({"temperature_c": DEGREES, "sky": "overcast"})
        messages += [asked.message, {"role": "tool", "tool_call_id": calls[0].id, "content": result}]
        answer = chat.create(model="any", messages=messages, tools=TOOLS, temperature=0, max_tokens=96).choices[0]
    report(result=result, answer=answer.message.content, finish_reason=answer.finish_reason)
    if str(DEGREES) not in (answer.message.content or ""):
        raise SystemExit("the answer does not use the tool's result")


if __name__ == "__main__":
    main()
