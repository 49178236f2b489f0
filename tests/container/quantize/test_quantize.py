"""`mainstay quantize`, and serving what it makes."""

import asyncio
import signal
import subprocess

import pytest
import torch
from huggingface_hub import AsyncInferenceClient
from safetensors.torch import load_file

from bench.server import MAINSTAY, Server
from mainstay.container.quantize import autoawq, command, output
from mainstay.engine.checkpoint import hf_config
from mainstay.engine.models import families
from mainstay.engine.protocol.errors import StartError
from tests import ROOT
from tests.engine.checkpoints import Oracle, save_tiny
from tests.engine.quantization.writers import awq_weights, opened, replace_weights, save_pair, save_plain

pytestmark = pytest.mark.slow

TEXT = ROOT / "README.md"
MODEST = ["--calibration", str(TEXT), "--samples", "2", "--sample-tokens", "32"]


def unpacked(folder):
    tensors = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    plain = {name: each for name, each in tensors.items() if name.endswith((".weight", ".bias"))}
    return plain | {f"{name}.weight": awq_weights(tensors, name) for name in modules}


async def chat(server, kill_after=None):
    pieces, messages = [], [{"role": "user", "content": "Tell me a long story."}]
    async with AsyncInferenceClient(base_url=server.url) as client:
        chunks = await client.chat.completions.create(
            model="tgi", messages=messages, max_tokens=3000, temperature=0, stream=True
        )
        async for chunk in chunks:
            pieces.append(chunk.choices[0].delta.content or "")
            if len(pieces) == kill_after:
                server.signal_engine(signal.SIGKILL)
    return "".join(pieces), chunk.choices[0].finish_reason


def test_its_checkpoint_serves_on_two_ranks_and_heals(tmp_path, tokenizer):
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "num_hidden_layers": 1}
    original, out = save_tiny(tmp_path / "original", tie_word_embeddings=True, **sizes), tmp_path / "new" / "awq"
    tokenizer.save_pretrained(original)
    subprocess.run([*MAINSTAY, "quantize", original, out, *MODEST], check=True)
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    replace_weights(original, unpacked(out))
    with Server("--model-id", str(out), "--quantize", "awq", "--dtype", "float32", "--num-shard", "2") as server:
        assert server.call("/info").json["quantization"] == "awq"
        text, reason = asyncio.run(chat(server, kill_after=20))
        assert (reason, server.status()["restarts"]) == ("length", 1)
        assert server.line(target="text_generation_router::server")["resumes"] == 1
    asked = [{"role": "user", "content": "Tell me a long story."}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    assert text.startswith(tokenizer.decode(Oracle(original).greedy(prompt, 200), skip_special_tokens=True)[:-8])


@pytest.mark.parametrize("family", autoawq.FAMILIES)
def test_calibration_keeps_what_the_model_computes(tmp_path, family):
    original, out = save_plain(tmp_path / "original", family), tmp_path / "awq"
    out.mkdir()
    template = "additional_chat_templates/tool_use.jinja"
    (original / template).parent.mkdir()
    (original / template).write_text("tools")
    ids = torch.randint(300, (4, 16), generator=torch.Generator().manual_seed(0))
    autoawq.quantize(original, out, 32, ids.tolist())
    assert (out / template).read_text() == "tools"
    before = opened(original)(ids).logits
    replace_weights(original, unpacked(out))
    rounded = save_pair(tmp_path, "awq", family)[1]
    ours, uncalibrated = ((opened(each)(ids).logits - before).norm().item() for each in (original, rounded))
    assert 0 < ours < 1.3 * uncalibrated  # random weights give calibration little to gain


def test_the_quick_search_for_limits_finds_autoawqs():
    quantizer = object.__new__(autoawq._Quantizer)
    vars(quantizer).update(group_size=32, w_bit=4, zero_point=True)
    torch.manual_seed(0)
    weight, inputs = torch.randn(64, 96), torch.randn(2, 40, 96) * torch.rand(96)
    theirs = autoawq.AwqQuantizer._compute_best_clip(quantizer, weight, inputs)
    assert torch.isclose(quantizer._compute_best_clip(weight, inputs), theirs).float().mean() > 0.98


def test_the_group_size_fits_the_model(smol):
    model_config = families.describe(hf_config.read_config(smol))
    assert [command.group_size(model_config, asked) for asked in (None, 32)] == [64, 32]
    with pytest.raises(StartError, match=r"groups of 128 do not divide .* use 64"):
        command.group_size(model_config, 128)


def test_a_refusal_is_one_line_and_leaves_nothing(tmp_path, tiny, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (quantized, plain), out = save_pair(tmp_path, "awq"), tmp_path / "out"
    before = sorted(tmp_path.rglob("*"))
    for arguments, message in [
        ([tiny, plain, *MODEST], "is not an empty folder"),
        ([quantized, out, *MODEST], "already quantized (awq)"),
        ([tiny, out, "--calibration", plain / "model.safetensors"], "is not UTF-8"),
        ([tiny, out, "--calibration", plain / "generation_config.json"], "fewer than one sample of 512"),
        ([tiny, out, "--calibration", out], "No such file"),
    ]:
        capsys.readouterr()
        assert command.main(list(map(str, arguments))) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert message in line
        assert sorted(tmp_path.rglob("*")) == before


def test_an_interrupted_write_leaves_an_empty_folder_as_it_was(tmp_path):
    def interrupted():
        with output.whole_or_absent(tmp_path) as staging:
            (staging / "config.json").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert list(tmp_path.iterdir()) == []
