"""Queues a call to an asynchronous endpoint, and waits for its result in S3."""

import io
import json
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws import errors, uploads
from mainstay.infra.aws.runtime import Runtime, decode_reply, error_message
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import asynchronous, names
from mainstay.infra.planning.spec import Json

FIRST_POLL_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 5.0
_REMIND_SECONDS = 30
_SHOWN_CHARACTERS = 2048


class QueuedCall(NamedTuple):
    """The s3:// addresses of an asynchronous call."""

    output: str
    failure: str | None  # an endpoint may have no path for failures
    uploaded_body: str | None = None

    @property
    def locations(self) -> Json:
        return {"output_location": self.output, "failure_location": self.failure}


def send(runtime: Runtime, name: str, body: Json, bucket: str | None) -> QueuedCall:
    """Queue a call, with the longest time limit. A body that is too large to go with it is uploaded to `bucket`."""
    content = json.dumps(body | {"stream": False}).encode()
    uploaded = None
    if len(content) > asynchronous.INLINE_BYTES or not runtime.takes_inline_body:
        uploaded = _upload(runtime, name, content, bucket)
    source: Json = {"InputLocation": uploaded} if uploaded else {"Body": content}
    response = runtime.enqueue(**source, InvocationTimeoutSeconds=asynchronous.LONGEST_CALL_SECONDS)
    return QueuedCall(response["OutputLocation"], response.get("FailureLocation"), uploaded)


def _upload(runtime: Runtime, name: str, content: bytes, bucket: str | None) -> str:
    endpoint_id = runtime.aws.endpoint_id(name)
    output = (runtime.async_config or {}).get("OutputConfig", {}).get(asynchronous.OUTPUT_PATH, "")
    bucket = bucket or (_object(output)["Bucket"] if output.startswith("s3://") else endpoint_id.bucket)
    key = f"{names.async_prefix(name)}inputs/{uuid.uuid4()}.json"
    with console.progress("Uploading the body", len(content)) as bar:
        extra = uploads.expected_owner(endpoint_id, bucket)
        runtime.aws.client("s3").upload_fileobj(io.BytesIO(content), bucket, key, extra, bar.update)
    return f"s3://{bucket}/{key}"


def wait(aws: Aws, call: QueuedCall) -> Json:
    """Return the call's reply once it is in S3, or raise its failure."""
    began = time.monotonic()
    reminded_at = began
    pause = FIRST_POLL_SECONDS
    try:
        while (reply := _outcome(aws, call)) is None:
            now = time.monotonic()
            if now - began > asynchronous.LONGEST_WAIT_SECONDS + asynchronous.LONGEST_CALL_SECONDS:
                raise CommandError(f"nothing has come to {call.output}, and the call has expired: see `mainstay logs`")
            if now - reminded_at >= _REMIND_SECONDS:
                console.say(f"  no answer yet ({(now - began) / 60:.1f} min)")
                reminded_at = now
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
    except KeyboardInterrupt:
        console.say(f"The call goes on, and its answer will be in {call.output}")
        raise
    return reply


def _outcome(aws: Aws, call: QueuedCall) -> Json | None:
    """Return the reply, or None if the call has not ended. Once it has, the body that was uploaded for it goes."""
    answer = _read(aws, call.output)
    failure = _read(aws, call.failure) if call.failure and answer is None else None
    if call.uploaded_body and (answer is not None or failure is not None):
        with suppress(ClientError):  # a caller may be allowed to put and get, and nothing else
            aws.call("s3", "delete_object", **_object(call.uploaded_body))
    if failure is not None:
        words = error_message(failure.decode(errors="replace"))
        raise CommandError(f"the call failed: {' '.join(words.split())[:_SHOWN_CHARACTERS]}")
    return None if answer is None else decode_reply(answer)


def _read(aws: Aws, uri: str) -> bytes | None:
    try:
        return bytes(aws.call("s3", "get_object", **_object(uri))["Body"].read())
    except ClientError as error:
        if errors.code(error) == "NoSuchKey":
            return None
        advice = ". Waiting takes s3:GetObject and s3:ListBucket" if errors.is_denied(error) else ""
        raise CommandError(f"{uri} cannot be read: {errors.message(error)}{advice}") from error


def _object(uri: str) -> dict[str, str]:
    bucket, key = uploads.split_uri(uri)
    return {"Bucket": bucket, "Key": key}
