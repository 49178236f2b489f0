"""One tool round in each agent framework, with its default settings: a call of a tool, and an answer from the result.

A round returns the answer, and finds the server in the variables of `base_urls`. Each imports its own framework, which
only the clients' venv has.
"""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pydantic import BaseModel

QUESTION = "What is the weather in Brest right now?"
DEGREES = 17
MODEL = "any"
MAX_TOKENS = 1024  # Anthropic's API has no default

_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_DESCRIBED = {"name": "get_weather", "description": "Get the current weather in a city."}

Round = Callable[[bool], Awaitable[str]]  # it is told whether to stream

cities_asked: list[str] = []


class Weather(BaseModel):
    """The weather in a city."""

    city: str
    degrees: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities_asked.append(city)
    return json.dumps({"temperature_c": DEGREES, "sky": "overcast"})


def base_urls(url: str) -> dict[str, str]:
    return {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}


async def openai_chat(stream: bool) -> str:
    import openai

    chat = openai.OpenAI().chat.completions
    messages: Any = [{"role": "user", "content": QUESTION}]
    tools: Any = [{"type": "function", "function": _DESCRIBED | {"parameters": _CITY}}]

    def next_turn() -> Any:
        if not stream:
            return chat.create(model=MODEL, messages=messages, tools=tools).choices[0].message
        with chat.stream(model=MODEL, messages=messages, tools=tools) as events:
            return events.get_final_completion().choices[0].message

    turn = next_turn()
    messages.append(turn)
    for call in turn.tool_calls or []:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return str(next_turn().content)


async def openai_responses(stream: bool) -> str:
    import openai

    responses = openai.OpenAI().responses
    items: Any = [{"role": "user", "content": QUESTION}]
    tools: Any = [{"type": "function", "parameters": _CITY} | _DESCRIBED]

    def next_turn() -> Any:
        if not stream:
            return responses.create(model=MODEL, input=items, tools=tools)
        with responses.stream(model=MODEL, input=items, tools=tools) as events:
            return events.get_final_response()

    output = next_turn().output
    items += output
    for call in (item for item in output if item.type == "function_call"):
        result = get_weather(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return str(next_turn().output_text)


async def anthropic_sdk(stream: bool) -> str:
    import anthropic

    client = anthropic.Anthropic()
    messages: Any = [{"role": "user", "content": QUESTION}]
    tools: Any = [_DESCRIBED | {"input_schema": _CITY}]

    def next_turn() -> Any:
        if not stream:
            return client.messages.create(model=MODEL, max_tokens=MAX_TOKENS, messages=messages, tools=tools).content
        with client.messages.stream(model=MODEL, max_tokens=MAX_TOKENS, messages=messages, tools=tools) as events:
            return events.get_final_message().content

    blocks = next_turn()
    calls = [block for block in blocks if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)} for call in calls]
    if results:
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        blocks = next_turn()
    return "".join(block.text for block in blocks if block.type == "text")


async def openai_agents(stream: bool, output_type: type | None = None) -> str:
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Weather", tools=[function_tool(get_weather)], output_type=output_type)
    if not stream:
        return str((await Runner.run(agent, QUESTION)).final_output)
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return str(result.final_output)


async def pydantic_ai(provider: str, stream: bool, output_type: type = str) -> str:
    from pydantic_ai import Agent

    agent = Agent(f"{provider}:{MODEL}", tools=[get_weather], output_type=output_type)
    if not stream:
        return str((await agent.run(QUESTION)).output)
    async with agent.run_stream(QUESTION) as result:
        return str(await result.get_output())


async def langgraph(stream: bool) -> str:
    from langchain.agents import create_agent

    graph = create_agent(f"openai:{MODEL}", tools=[get_weather])
    start = {"messages": [{"role": "user", "content": QUESTION}]}
    if not stream:
        return str((await graph.ainvoke(start))["messages"][-1].content)
    messages = [message async for message, _ in graph.astream(start, stream_mode="messages")]
    return "".join(message.content for message in messages if message.type == "AIMessageChunk")


async def strands(stream: bool, model: object = None) -> str:
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    model = model or OpenAIModel(model_id=MODEL, stream=stream)
    agent = Agent(model=model, tools=[tool(get_weather)], callback_handler=None)  # which would print the answer
    return str(await agent.invoke_async(QUESTION)).removesuffix("\n")


ROUNDS: dict[str, Round] = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_sdk,
    "openai-agents": openai_agents,
    "pydantic-ai": partial(pydantic_ai, "openai"),
    "pydantic-ai-chat": partial(pydantic_ai, "openai-chat"),
    "pydantic-ai-anthropic": partial(pydantic_ai, "anthropic"),
    "langgraph": langgraph,
    "strands": strands,
}
# These answer with a `Weather`.
STRUCTURED_ROUNDS: dict[str, Round] = {
    "openai-agents-structured": partial(openai_agents, output_type=Weather),
    "pydantic-ai-structured": partial(pydantic_ai, "openai", output_type=Weather),
    "pydantic-ai-anthropic-structured": partial(pydantic_ai, "anthropic", output_type=Weather),
}
