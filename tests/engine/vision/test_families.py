"""Each vision family, tiny, in the engine, against transformers' own processor and `generate`."""

import random

import numpy as np
import pytest
import torch
from msgspec import structs

from mainstay.engine.attention.two_way import TwoWayAttention
from mainstay.engine.core.ngram_proposer import NgramProposer
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.kernels import matmul
from mainstay.engine.models.transformers import images
from mainstay.engine.vision import encoding, pieces
from mainstay.engine.worker import image_inputs
from tests.engine.attention.ragged import LikeAGpu
from tests.engine.checkpoints import on_device, read, real_engine, source
from tests.engine.fakes import ids, run
from tests.engine.lora.peft_adapters import stored, write_adapter
from tests.engine.vision import tiny
from tests.engine.vision.served import TOKENS, Served, assert_answer, logprobs, to_submit
from tests.engine.vision.tiny import noise

ONE = ["Look:\n", noise(90, 61), "\nWhat is in the picture, if anything at all?"]
SEVERAL = [noise(20, 33), noise(1, 1), "and\n\n", noise(50, 50), "Which?"]
TEXT = ["No image here, only some words."]
ALL = [ONE, TEXT, SEVERAL]


@pytest.fixture(scope="module", params=[*tiny.KINDS, "gemma3 on transformers"])
def served(request, tmp_path_factory):
    if request.param not in tiny.SAMPLE and not request.config.getoption("--all-families"):
        pytest.skip("`make sweep` runs the other families")
    model_type, _, model_impl = request.param.partition(" on ")
    return Served(tmp_path_factory.mktemp(model_type), model_type, model_impl or "auto")


@pytest.fixture
def encoded(monkeypatch):
    """The digest of each image that is encoded."""
    digests = []
    read_pixels = encoding.read_pixels
    monkeypatch.setattr(encoding, "read_pixels", lambda image: digests.append(image.digest) or read_pixels(image))
    return digests


def test_alone(served):
    for parts in (ONE, SEVERAL):
        served.check(real_engine(served.model), [parts])


@pytest.mark.parametrize(
    "how",
    [
        {"step_tokens": 23, "overlap": True},
        {"back_end": "gather"},
        pytest.param(
            {"step_tokens": 40, "back_end": "in-place", "page_tokens": 8, "pages": 256}, marks=pytest.mark.slow
        ),
        pytest.param({"graph_rows": (4,)}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_batched_with_text_and_chunked(served, how):
    served.check(real_engine(served.model, **how), ALL)


def test_any_size_gives_the_processors_tokens_and_pixels(served):
    rng = random.Random(0)
    for size in [(1, 1), (9, 400), (400, 3), (64, 64), *((rng.randint(1, 130), rng.randint(1, 130)) for _ in range(8))]:
        if served.name == "mistral3" and size == (400, 3):  # which the processor makes 0 high
            continue
        parts = ["a\n", noise(*size), "\nb"]
        expected = served.reference.inputs(parts)
        [choice] = served.validate(parts)
        [image] = choice.pixels.images
        assert choice.prompt_ids == expected["input_ids"][0].tolist(), size
        inputs = served.model.tower.process(encoding.read_pixels(image), image.is_resized)
        assert np.array_equal(inputs["pixel_values"], expected["pixel_values"]), size


def test_a_prefix_hit_needs_no_tower(served, encoded):
    engine = real_engine(served.model)
    served.check(engine, [ONE])
    longer = [*ONE, " And in this?", noise(20, 33)]
    [cached] = served.check(engine, [longer])
    first, second = served.validate(longer)[0].pixels.images
    assert cached >= first.end
    assert encoded == [first.digest, second.digest]


def test_a_prefix_hit_that_would_end_inside_an_image(served):
    prompts = (["a" * length, noise(90, 61)] for length in range(20, 52))

    def last_boundary(parts):
        [choice] = served.validate(parts)
        boundary = (len(choice.prompt_ids) - 1) // 32 * 32
        [image] = choice.pixels.images
        return boundary if image.start < boundary < image.end and image.start > 32 else 0

    parts = next(filter(last_boundary, prompts))
    engine = real_engine(served.model)
    served.check(engine, [parts])
    [image] = served.validate(parts)[0].pixels.images
    assert served.check(engine, [parts]) == [image.start // 32 * 32 if image.two_way else last_boundary(parts)]


def test_two_images_with_the_same_ids_share_no_page(served):
    other = [ONE[0], noise(90, 61, seed=1), ONE[2]]
    first, second = (served.reference.answer(parts, TOKENS) for parts in (ONE, other))
    assert first.prompt == second.prompt
    assert first.logprobs != pytest.approx(second.logprobs, abs=5e-3)
    engine = real_engine(served.model)
    assert served.check(engine, [ONE]) + served.check(engine, [other]) == [0, 0]


def test_the_choices_of_a_request_encode_each_image_once(served, encoded):
    choices = served.validate(SEVERAL, n=3)
    for events in run(real_engine(served.model), *(to_submit(choice, group=7) for choice in choices)):
        assert_answer(served.reference.answer(SEVERAL, TOKENS), choices[0].prompt_ids, events)
    assert encoded == [image.digest for image in choices[0].pixels.images]


def test_after_preemption_that_loses_the_pages_and_the_features(served, encoded):
    engine = real_engine(served.model, step_tokens=64)
    engine.images._feature_bytes = 0
    step, preempted = engine.step, set()

    def step_and_preempt():
        for sequence in list(engine.scheduler.running):
            if len(sequence.tokens) > sequence.request.prompt_length + 1 and sequence not in preempted:
                preempted.add(sequence)
                engine.kv_cache.invalidate([sequence])
                engine.scheduler.preempt(sequence)
        return step()

    engine.step = step_and_preempt
    served.check(engine, ALL)
    assert len(preempted) == len(ALL)
    assert len(encoded) > len(set(encoded))


def test_drafts_and_sampled_image_tokens_are_plain_tokens(served, monkeypatch):
    image_id = served.family.image_id
    bias = {"sequence_bias": [[[image_id], 100.0]]}
    [(prompt_ids, events)] = served.run(real_engine(served.model, speculate=4), [ONE], logit_bias={str(image_id): 100})
    assert ids(events) == [image_id] * TOKENS
    assert_answer(served.reference.answer(ONE, TOKENS, **bias), prompt_ids, events)

    expected = served.reference.answer(ONE, TOKENS)
    text = expected.prompt + expected.ids
    monkeypatch.setattr(
        NgramProposer, "propose", lambda _, tokens, max_tokens: [text[len(tokens)], image_id][:max_tokens]
    )
    served.check(real_engine(served.model, speculate=4), [ONE])


@pytest.mark.slow
def test_the_comparison_fails_without_each_mechanism(served, monkeypatch):
    faults = [(image_inputs, "_overlaps", lambda image, start, end: [(range(image.start, image.start + 1), slice(1))])]
    if served.name.startswith("qwen"):
        faults.append((image_inputs, "three_positions", lambda plan, plain: [plain] * 3))
        faults.append((image_inputs, "rope_offset", lambda images, position: 0))
    if served.name.startswith("qwen3_vl"):
        faults.append((images, "_add", lambda *_: None))
    if served.name.startswith("gemma"):
        faults.append((TwoWayAttention, "__call__", lambda *_: None))
    if served.name == "gemma4":
        faults.append((type(served.family), "is_two_way", lambda *_: True))
    for fault in faults:
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            [(_, events)] = served.run(real_engine(served.model), [ONE])
        assert len(ids(events)) == TOKENS
        assert logprobs(events) != pytest.approx(served.reference.answer(ONE, TOKENS).logprobs, abs=1e-3), fault[1]


@pytest.mark.slow
def test_in_the_smallest_pieces_with_a_step_between_each_two(served, monkeypatch):
    monkeypatch.setattr(pieces, "_PRODUCTS_PER_THREAD", 1)
    advance = encoding.TowerEncoding.advance
    monkeypatch.setattr(encoding.TowerEncoding, "advance", lambda self, seconds: advance(self, 0.0))
    engine = real_engine(served.model)
    choices = [served.validate(ONE)[0], served.validate(TEXT, tokens=20)[0]]
    engine.receive(0, submits := list(map(to_submit, choices)))
    events = []
    while engine.scheduler.running or engine.scheduler.waiting:
        events += engine.step().get(0, [])
    tokens = [event for event in events if ids([event])]
    assert [token.ticket for token in tokens] == [submits[1].ticket] * 20 + [submits[0].ticket] * TOKENS
    assert_answer(served.reference.answer(ONE, TOKENS), choices[0].prompt_ids, tokens[20:])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["quantized text", "16 bits on a CPU", "16 bits as on a GPU"])
def test_in_fewer_bits(served, how):
    saved = read(served.config, source(served.folder, "eetq" if how == "quantized text" else None))
    if how == "16 bits as on a GPU":
        model = on_device(saved, LikeAGpu(torch.device("cpu"), torch.float16, custom_kernels=False), pack=matmul.plain)
    else:
        model = on_device(saved, Hardware(torch.device("cpu"), torch.float16))
    [(_, events)] = served.run(real_engine(model, back_end=None if model.hardware.has_native else "gather"), [ONE])
    assert logprobs(events)[0] == pytest.approx(served.reference.answer(ONE, TOKENS).logprobs[0], abs=0.15)


@pytest.mark.slow
def test_under_an_adapter_of_the_text_model(served, tmp_path):
    adapted = tiny.Reference(served.folder, served.name)
    targets = {"target_modules": ["q_proj", "v_proj"], "exclude_modules": ".*(vision|visual).*"}
    write_adapter(served.folder, tmp_path, net=adapted.net, **targets)
    [choice] = served.validate(ONE)
    requests = [structs.replace(to_submit(choice), adapter=stored(tmp_path)), to_submit(choice)]
    engine = real_engine(served.model, loras=1)
    for reference, request in zip((adapted, served.reference), requests, strict=True):
        assert_answer(reference.answer(ONE, TOKENS), choice.prompt_ids, *run(engine, request))


def test_deploy_knows_the_towers_size(served):
    tower_weights = sum(tensor.numel() for tensor in served.model.tower.named_tensors().values())
    text_only = structs.replace(served.config, vision=None)
    for size in (
        lambda config: tensor_parallel.weight_bytes(tensor_parallel.local(config, 2), 2),
        lambda config: tensor_parallel.host_bytes(config, 2, 2, None),
    ):
        assert size(served.config) - size(text_only) == 2 * tower_weights
