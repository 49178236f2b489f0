"""The base model never answers in an adapter's place."""

import pytest

from mainstay.engine.checkpoint import model_files
from mainstay.engine.protocol.errors import StartError
from tests.engine.checkpoint.test_sources import MODEL, lay, under

ADAPTER = {"adapter_config.json": "{}", "adapter_model.safetensors": "w"}


def readings(folder, files):
    """Return the checks of a folder, of what is downloaded from the Hub, and of an S3 prefix."""
    small = {name: text for name, text in files.items() if model_files.matches(name, model_files.SMALL)}
    return [
        lambda: model_files.require_config(lay(folder / "whole", files)),
        lambda: model_files.require_config(lay(folder / "small", small)),
        lambda: model_files.select("s3://models", under("outer/", files)),
    ]


@pytest.mark.parametrize("inner", ["adapter", "loras/legal"])
def test_an_adapter_in_a_subfolder_is_refused(tmp_path, inner):
    adapter = under(f"{inner}/", ADAPTER)
    beside_gguf = ["m.gguf", f"{inner}/adapter_config.json"]
    for read in [*readings(tmp_path, MODEL | adapter), lambda: model_files.select("s3://models", beside_gguf)]:
        with pytest.raises(StartError, match=f"holds a LoRA adapter in '.*{inner}'.* merge it"):
            read()


@pytest.mark.parametrize("inner", ["checkpoint-500", "runs/checkpoint-5/default", "last-checkpoint", ".trash"])
def test_a_trainer_s_checkpoints_are_passed_over(tmp_path, inner):
    for read in readings(tmp_path, MODEL | under(f"{inner}/", ADAPTER)):
        read()


@pytest.mark.parametrize(("body", "status"), [({"inputs": "a"}, 422), ({"prompt": "a", "stream": True}, 400)])
def test_a_request_for_an_adapter_is_refused(front, body, status):
    header = "X-Amzn-SageMaker-Adapter-Identifier"
    reply = front.call("/invocations", body | {"max_tokens": 1}, {header: "legal"})
    assert (reply.status, f"`{header}` is not supported" in reply.body.decode()) == (status, True)
