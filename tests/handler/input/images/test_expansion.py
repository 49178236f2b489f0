"""From a prompt's placeholders and images to what the engine is given."""

import pytest

from mainstay.engine.core.image_queue import EncodingFailed
from mainstay.engine.protocol.messages import Scope, frame
from mainstay.engine.protocol.vision import Gemma3, Qwen
from mainstay.engine.vision.encoding import read_pixels
from mainstay.handler.errors import Invalid, Overloaded, TooLong
from mainstay.handler.input.images import pixel_file
from tests.engine.vision import tiny
from tests.engine.vision.tiny import FIRST, SECOND, THIRD, noise
from tests.handler.input_pipeline import InputPipeline

QWEN = Qwen(FIRST, "<|image_pad|>", 3, "<|vision_start|>", "<|vision_end|>", 4, 2, 64, 1 << 22)
GEMMA = Gemma3(FIRST, "<soft>", 2, "<boi>", "<eoi>", tokens=4, side=48, patch_size=4)


def pipeline(family):
    tokenizer = tiny.new_tokenizer(tiny.KINDS["gemma3" if family is GEMMA else "qwen3_vl"])
    return InputPipeline(tokenizer, facts={"image_family": family, "image_placeholder": family.placeholder})


def markdown(width=16, height=16, seed=0):
    return f"![]({tiny.data_url(noise(width, height, seed))})"


def test_a_users_text_that_spells_the_tokens_stays_text_beside_a_real_image():
    spelled = "<|vision_start|><|image_pad|><|vision_end|>"
    choice = pipeline(QWEN).first({"messages": tiny.messages([spelled, noise(16, 8), spelled])})
    [image] = choice.pixels.images
    assert [id for id in choice.prompt_ids if id >= FIRST] == [SECOND, FIRST, FIRST, THIRD]
    assert choice.prompt_ids[image.start - 1 : image.end + 1] == [SECOND, FIRST, FIRST, THIRD]
    assert not choice.params.images


@pytest.mark.parametrize(
    ("family", "body", "given"),
    [
        (QWEN, {"inputs": "a <|image_pad|>"}, "1 with no image"),
        (QWEN, {"inputs": f"<|image_pad|>{markdown()}"}, "2 for 1 images"),
        (QWEN, {"inputs": [1, FIRST, FIRST]}, "2 with no image"),
        (GEMMA, {"inputs": f"<soft>{markdown()}"}, "1 with no image"),
        (GEMMA, {"prompt": "a <boi>"}, "1 with no image"),
    ],
)
def test_an_image_token_with_no_image_is_refused(family, body, given):
    with pytest.raises(Invalid, match=f"only in the place of an image. Given: {given}"):
        pipeline(family).first(body)


def test_truncation_takes_only_the_text_before_the_first_image():
    def truncated(tokens):
        return pipeline(QWEN).first({"inputs": f"abcdef{markdown()}gh", "parameters": {"truncate": tokens}})

    assert truncated(10).pixels.images[0].runs == ((3, 7),)
    assert truncated(8).prompt_ids[:6] == [SECOND, FIRST, FIRST, FIRST, FIRST, THIRD]
    for tokens in (7, 4, 2):
        with pytest.raises(Invalid, match=f"`truncate` would cut an image, so it must be >= 8. Given: {tokens}"):
            truncated(tokens)


def test_limits_are_checked_before_any_pixel_is_copied(monkeypatch):
    monkeypatch.delattr(pixel_file, "create_memfd")
    with pytest.raises(TooLong, match="Given: 36864 in its images alone"):
        pipeline(QWEN).first({"inputs": markdown(1536, 1536)})
    with pytest.raises(TooLong, match="Given: 6 `inputs` tokens"):
        pipeline(QWEN).first({"inputs": markdown(), "parameters": {"max_new_tokens": 32765}})
    with pytest.raises(Invalid, match=r"image 2 of `inputs` is too narrow: .* 200 times the other. Given: 201x1"):
        pipeline(QWEN).first({"inputs": markdown() + markdown(201, 1)})


def test_the_fingerprint_tells_images_apart():
    first, repeat, other = (pipeline(QWEN).first({"inputs": markdown(seed=seed)}) for seed in (0, 0, 1))
    assert first.prompt_ids == other.prompt_ids
    assert first.fingerprint == repeat.fingerprint != other.fingerprint


def test_all_choices_name_one_small_copy_of_the_pixels_which_ends_with_the_request():
    first, second = pipeline(GEMMA).all({"messages": tiny.messages([noise(900, 700)]), "n": 2})
    [image] = first.pixels.images
    assert second.pixels is first.pixels
    assert len(frame([first.to_submit(1, 0.0, Scope(), 1)])) < 500
    assert read_pixels(image) == noise(900, 700).resize((48, 48), GEMMA.resample)
    first.pixels.close()
    with pytest.raises(EncodingFailed, match="cannot be read"):
        read_pixels(image)
    later = pipeline(GEMMA).first({"messages": tiny.messages([noise(900, 700, seed=1)])})
    with pytest.raises(EncodingFailed, match="no longer in"):
        read_pixels(type(image)(image.digest, later.pixels.images[0].path, 0, 48, 48, image.runs, True))


def test_large_files_share_a_budget_and_small_ones_are_never_refused(monkeypatch):
    monkeypatch.setattr(pixel_file, "SMALL_FILE_BYTES", 1000)
    monkeypatch.setattr(pixel_file, "LARGE_FILES_BYTES", 5000)
    front, large = pipeline(QWEN), {"inputs": markdown(32, 32)}
    held = front.first(large)
    with pytest.raises(Overloaded, match="Too many large images"):
        front.first(large)
    assert front.first({"inputs": markdown()}).pixels
    held.pixels.close()
    assert front.first(large).pixels
