"""`mainstay invoke`: the answer on standard output as it comes, then its timings on standard error."""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from mainstay.infra import console
from mainstay.infra.aws import async_calls
from mainstay.infra.aws.async_calls import QueuedCall
from mainstay.infra.aws.runtime import Runtime
from mainstay.infra.commands import options
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.spec import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    add = parser.add_argument
    add("prompt", nargs="?", help="default: standard input")
    add("--chat", action="store_true", help="send the prompt as a user's message, through the chat template")
    add("--max-new-tokens", "--max-tokens", type=options.whole(1, 2**31), metavar="N", help="default: 256")
    add("--temperature", type=options.number(0, 100), metavar="T", help="default: greedy")
    add("--body", metavar="FILE", help="send this JSON in place of a prompt; - is standard input")
    add("--no-stream", action="store_true", help="wait for the whole answer")
    add("--component", "--adapter", type=options.name, metavar="NAME", help="default: the endpoint's base component")
    add("--endpoint-url", type=options.matching(r"https?://\S+", "a URL"), metavar="URL", help="of `mainstay local`")

    add = parser.add_argument_group("asynchronous endpoints").add_argument
    address = options.matching(r"s3://[^/]+/.+", "the s3:// address of an object")
    add("--async", dest="asynchronous", action="store_true", help="queue the call. Default: if the endpoint is one")
    add("--no-wait", action="store_true", help="print where the answer will be, and end")
    add("--result", type=address, metavar="S3URI", help="send nothing, and wait for this answer to an earlier call")
    add("--failure", type=address, metavar="S3URI", help="where that call's error would be")
    add("--bucket", type=options.bucket, help="for a body over 128,000 bytes. Default: that of the answers")


def run(arguments: argparse.Namespace) -> int:
    _check_options(arguments)
    body = {} if arguments.result else _body(arguments)
    runtime = Runtime(arguments.name, arguments.component, arguments.profile, arguments.region, arguments.endpoint_url)
    began = time.monotonic()
    text = ""
    finish_reason = None
    timings: Json = {}
    queued = _queued_call(runtime, body, arguments)
    if queued and arguments.no_wait:
        if arguments.json:
            console.show_json({"request_id": runtime.request_id, **queued.locations})
        else:
            console.show(queued.output)
        return 0
    streamed = runtime.can_stream and not (arguments.no_stream or queued)
    events: Iterable[Json]
    if queued:
        events = [async_calls.wait(runtime.aws, queued)]
    else:
        events = runtime.events(body) if streamed else [runtime.reply(body)]
    try:
        for event in events:
            if error := event.get("error"):
                raise CommandError(str(error.get("message", error) if isinstance(error, dict) else error))
            for delta, reason in _deltas(event):
                text += delta
                finish_reason = reason or finish_reason
                if not arguments.json:
                    print(console.inert(delta) if sys.stdout.isatty() else delta, end="", flush=True)
            timings = event.get("timings") or timings
    finally:
        if text and not arguments.json and not text.endswith("\n"):
            print(flush=True)
    if streamed and not finish_reason:  # boto3 takes a body that ends early for a whole one
        raise CommandError("the stream ended before the answer did")
    timings |= {"round_trip_ms": round((time.monotonic() - began) * 1000, 3)}
    if arguments.json:
        answer = {"text": text, "finish_reason": finish_reason, "request_id": runtime.request_id, "timings": timings}
        print(json.dumps(answer | (queued.locations if queued else {})))
    else:
        console.say(_summary(timings, finish_reason))
    return 0


def _check_options(arguments: argparse.Namespace) -> None:
    if arguments.failure and not arguments.result:
        raise CommandError("--failure goes with --result")
    if arguments.result and (arguments.prompt or arguments.body or arguments.no_wait):
        raise CommandError("--result waits for an earlier call, so it goes with no prompt, --body or --no-wait")
    if arguments.component and (arguments.asynchronous or arguments.no_wait):
        raise CommandError("an asynchronous endpoint has no components: name an adapter as `model`, in a --body")


def _queued_call(runtime: Runtime, body: Json, arguments: argparse.Namespace) -> QueuedCall | None:
    """Queue the call, or return the earlier one that `--result` names. None is a real-time call."""
    if arguments.result:
        return QueuedCall(arguments.result, arguments.failure)
    if not (runtime.async_config or arguments.asynchronous or arguments.no_wait):
        return None
    queued = async_calls.send(runtime, arguments.name, body, arguments.bucket)
    again = {
        "--result": queued.output,
        "--failure": queued.failure,
        "--endpoint-url": arguments.endpoint_url,
        "--region": arguments.region,
        "--profile": arguments.profile,
    }
    words = [word for option, value in again.items() if value for word in (option, value)]
    console.say("The call is queued, and goes on without this command. To get its answer later:")
    console.say(f"  {shlex.join(['mainstay', 'invoke', arguments.name, *words])}")
    if runtime.is_idle:
        console.say(f"{arguments.name} has scaled to zero, so an instance must start first. That takes minutes.")
    if not queued.failure:
        console.say("The endpoint has no path for failures, so one would show only in its log and its error topic.")
    return queued


def _read(source: str) -> str:
    try:
        return (sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()).decode("utf-8-sig")
    except UnicodeError:
        raise CommandError(f"{'standard input' if source == '-' else source} is not UTF-8") from None


def _body(arguments: argparse.Namespace) -> Json:
    if arguments.body:
        if arguments.prompt or arguments.chat or arguments.max_new_tokens or arguments.temperature is not None:
            raise CommandError("--body is the whole request, so it goes with no prompt, --chat or sampling option")
        try:
            body = json.loads(_read(arguments.body))
        except ValueError as error:
            raise CommandError(f"--body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise CommandError("--body must be a JSON object")
        return body
    if arguments.prompt is None and sys.stdin.isatty():
        raise CommandError("give a prompt, as an argument or on standard input")
    prompt = _read("-") if arguments.prompt in (None, "-") else arguments.prompt
    tokens = arguments.max_new_tokens or 256
    temperature = arguments.temperature or 0
    if arguments.chat:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": temperature}
    # TGI, which this may be asked to compare with, refuses a temperature of 0. LMI samples unless told not to.
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    parameters = {"max_new_tokens": tokens, "details": True, "return_full_text": False}
    return {"inputs": prompt, "parameters": parameters | sampling}


def _deltas(event: Json) -> Iterator[tuple[str, str | None]]:
    """Yield the new text in an event or a reply of any dialect, with the finish reason if the answer ends there."""
    for choice in event.get("choices", [])[:1]:
        message = choice.get("delta") or choice.get("message") or {}
        yield message.get("content") or choice.get("text") or "", choice.get("finish_reason")
    ended = event.get("generated_text") is not None
    reason = str((event.get("details") or {}).get("finish_reason") or "end") if ended else None
    if token := event.get("token"):
        yield "" if token.get("special") else token["text"], reason
    elif ended:
        yield event["generated_text"], reason


def _summary(timings: Json, finish_reason: str | None) -> str:
    trip = f"{timings['round_trip_ms']:.0f} ms there and back"
    if "total_ms" not in timings:
        return f"{trip}; the endpoint sent no timings"
    resumes = f", resumed {timings['resumes']}x" if timings["resumes"] else ""
    return (
        f"{timings['prompt_tokens']} tokens in ({timings['cached_tokens']} cached), {timings['generated_tokens']} out,"
        f" ended by {finish_reason}{resumes}\n"
        f"first token {timings['first_token_ms']:.0f} ms (queue {timings['queue_ms']:.0f}),"
        f" {timings['time_per_token_ms']:.1f} ms a token, {timings['total_ms']:.0f} ms in the server, {trip}"
    )
