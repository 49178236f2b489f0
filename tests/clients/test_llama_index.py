import sys
from unittest.mock import Mock

import pytest

from bench.loopback import MAINSTAY
from tests.clients.conftest import PROMPT, TOKENS
from tests.infra.local.running import local


@pytest.fixture(scope="module")
def llm(server):
    """It parses each part as a whole reply, so its stream is not re-cut."""
    with local(server.url, command=MAINSTAY) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        patch.setitem(sys.modules, "llama_cpp", Mock())  # which it imports, never uses, and would take minutes to build
        from llama_index.llms.sagemaker_endpoint import SageMakerLLM

        yield SageMakerLLM("llm", model_kwargs={"max_new_tokens": TOKENS, "top_k": 1})


# Its stream parser drops a text's first letters if they are among those of `generated_text`, which "T" is not.
def test_complete_and_stream_complete(llm, completion):
    assert llm.complete(PROMPT, formatted=True).text == completion
    assert [response.text for response in llm.stream_complete(PROMPT, formatted=True)] == [completion]
