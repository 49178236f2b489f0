"""Has a vision model describe a drawing: `python -m bench.vision [MODEL]`.

The text must be transformers', both in float32. It is asked for through chat beside a text stream, whose gaps it
reports, then through a kill of the engine, and then through Responses and Anthropic's Messages.
"""

import argparse
import base64
import io
import json
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import Any

import anthropic
import openai
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from bench.server import Server, wait_for

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture."
TOKENS_BEFORE_THE_KILL = 3
TOKENS_ALONE = 100
PNG_URL = "data:image/png;base64,"
CLIENT: dict[str, Any] = {"api_key": "none", "max_retries": 0, "timeout": 1800}


def drawing() -> Image.Image:
    """Return a house with a tree beside it. It is square, which gives SmolVLM the most crops."""
    image = Image.new("RGB", (640, 640), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 480, 640, 640), "green")
    draw.ellipse((480, 40, 600, 160), "yellow")
    draw.rectangle((120, 300, 360, 500), "red")
    draw.polygon([(90, 300), (240, 170), (390, 300)], "saddlebrown")
    draw.rectangle((210, 400, 270, 500), "black")
    draw.rectangle((490, 380, 520, 500), "saddlebrown")
    draw.ellipse((435, 260, 575, 400), "darkgreen")
    return image


def drawing_in_base64() -> str:
    file = io.BytesIO()
    drawing().save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def reference_text(model_id: str, tokens: int, processor_kwargs: dict[str, Any]) -> tuple[str, int]:
    """Return transformers' description, and the length of its prompt."""
    processor = AutoProcessor.from_pretrained(model_id)
    net = AutoModelForImageTextToText.from_pretrained(model_id, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[drawing()], return_tensors="pt", **processor_kwargs)
    [ids] = net.generate(**inputs, do_sample=False, max_new_tokens=tokens)
    prompt_tokens = inputs.input_ids.shape[1]
    return processor.decode(ids[prompt_tokens:], skip_special_tokens=True), prompt_tokens


def describe(server: Server, tokens: int, on_token: Callable[[int], object] = lambda count: None) -> tuple[str, int]:
    """Return the server's description, and the length of its prompt. No page is shared with an earlier call."""
    url = PNG_URL + drawing_in_base64()
    content: Any = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    client = openai.OpenAI(base_url=f"{server.url}/v1", **CLIENT)
    chunks = client.chat.completions.create(
        model="tgi",
        messages=[{"role": "user", "content": content}],
        max_tokens=tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_salt": str(time.monotonic())},
    )
    texts = []
    prompt_tokens = 0
    for chunk in chunks:
        if chunk.usage:
            prompt_tokens = chunk.usage.prompt_tokens
        if chunk.choices and chunk.choices[0].delta.content:
            texts.append(chunk.choices[0].delta.content)
            on_token(len(texts))
    return "".join(texts), prompt_tokens


def describe_by_responses(server: Server, tokens: int) -> tuple[str, int]:
    image = {"type": "input_image", "image_url": PNG_URL + drawing_in_base64(), "detail": "auto"}
    items: Any = [{"role": "user", "content": [image, {"type": "input_text", "text": QUESTION}]}]
    client = openai.OpenAI(base_url=f"{server.url}/v1", **CLIENT)
    reply = client.responses.create(model="tgi", input=items, max_output_tokens=tokens, temperature=0)
    assert reply.usage
    return reply.output_text, reply.usage.input_tokens


def describe_by_messages(server: Server, tokens: int) -> tuple[str, int]:
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": drawing_in_base64()}}
    messages: Any = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    client = anthropic.Anthropic(base_url=server.url, **CLIENT)
    reply = client.messages.create(model="tgi", messages=messages, max_tokens=tokens, extra_body={"temperature": 0})
    text = "".join(block.text for block in reply.content if block.type == "text")
    return text, reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0)


def describe_beside_a_stream(server: Server, tokens: int) -> tuple[str, int]:
    """Do as `describe`, and print a text stream's gaps: alone, beside the image's encoding, and beside its prefill."""
    times: list[float] = []
    is_over = threading.Event()

    def read() -> None:
        parameters = {"max_new_tokens": 5000, "ignore_eos": True}
        for _ in server.stream("/generate_stream", {"inputs": "Once upon a time", "parameters": parameters}):
            times.append(time.monotonic())
            if is_over.is_set():
                return

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    wait_for(lambda: len(times) > TOKENS_ALONE, seconds=600)
    prefills = _prefill_steps(server)
    sent_at = time.monotonic()
    described = ThreadPoolExecutor(1).submit(describe, server, tokens)
    # The text before the image is prefilled at once, and the second prefill follows the tower's last slice.
    encoded_at = sent_at
    while not described.done():
        polled_at = time.monotonic()
        if _prefill_steps(server) >= prefills + 2:
            break
        encoded_at = polled_at
        time.sleep(0.1)
    description = described.result()
    is_over.set()
    reader.join()

    spans = list(pairwise(times))
    alone = [end - start for start, end in spans if end < sent_at]
    encoding = [end - start for start, end in spans if sent_at <= end < encoded_at]
    prefill = [end - start for start, end in spans if encoded_at <= end]
    print(f"The image took {encoded_at - sent_at:.1f} s to encode beside the stream, whose gaps were:")
    for name, gaps in (("alone", alone), ("while it was encoded", encoding), ("from its prefill on", prefill)):
        ratio = max(gaps) / max(alone)
        print(f"  {name}: median {1000 * median(gaps):.0f} ms, longest {1000 * max(gaps):.0f} ms ({ratio:.1f} times)")
    return description


def _prefill_steps(server: Server) -> float:
    return server.metrics().get('tgi_batch_inference_count{method="prefill"}', 0.0)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.vision", description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, metavar="MODEL")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--mm-processor-kwargs", default="{}", help="the server's, which transformers gets too")
    parser.add_argument("--hang-seconds", help="the server's, for a machine that is busy")
    arguments = parser.parse_args()
    expected = reference_text(arguments.model, arguments.tokens, json.loads(arguments.mm_processor_kwargs))
    flags = ["--dtype", "float32", "--max-batch-total-tokens", "8192"]
    flags += ["--mm-processor-kwargs", arguments.mm_processor_kwargs]
    flags += ["--hang-seconds", arguments.hang_seconds] if arguments.hang_seconds else []
    with Server("--model-id", arguments.model, *flags) as server:

        def kill(count: int) -> None:
            if count == TOKENS_BEFORE_THE_KILL:
                server.signal_engine(signal.SIGKILL)

        def check(how: str, description: tuple[str, int]) -> None:
            if description != expected:
                raise SystemExit(f"{how}, the text or the prompt's length differs:\n{description}\n{expected}")
            print(f"{how}, a prompt of {expected[1]} tokens gives transformers' text: {expected[0]!r}")

        server.settled()
        check("Beside a stream", describe_beside_a_stream(server, arguments.tokens))
        check("Through a kill", describe(server, arguments.tokens, kill))
        incident = server.line("Incident")
        print("The heal:", {name: incident[name] for name in ("kept", "recomputed_tokens", "longest_pause_ms")})
        check("Through Responses", describe_by_responses(server, arguments.tokens))
        check("Through Messages", describe_by_messages(server, arguments.tokens))
        if len(server.logged("Incident")) != 1:
            raise SystemExit(f"The engine failed by itself: {server.logged('Incident')[1:]}")


if __name__ == "__main__":
    main()
