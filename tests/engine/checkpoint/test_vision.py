"""Whether a checkpoint's images are served, and the reason that its callers get if not."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from mainstay.engine.protocol.errors import StartError
from mainstay.handler.errors import Invalid
from tests.engine.vision import tiny
from tests.engine.vision.served import describe, pipeline_of


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("saved"), "qwen3_vl")


def change(name, **fields):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))


def drop_tower(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "visual" not in name}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "lack the image processor's settings"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("[1"), "preprocessor_config.json cannot be"),
        (change("preprocessor_config.json", max_pixels="many"), "settings cannot be read"),
        (change("preprocessor_config.json", do_resize=False), "does not resize"),
        (change("config.json", image_token_id=5), "lacks the image token 5"),
        (change("config.json", model_type="glm4v"), "not built for the model type 'glm4v'"),
        (drop_tower, "no weights for its vision tower"),
    ],
)
def test_a_model_whose_images_cannot_be_served_is_served_for_text_and_says_why(saved, tmp_path, damage, reason):
    folder = shutil.copytree(saved, tmp_path / "model")
    damage(folder)
    model = describe(folder)
    assert model.model_config.vision is None
    pipeline, image = pipeline_of(model, "qwen3_vl"), tiny.noise(9, 9)
    for body in ({"inputs": f"![]({tiny.data_url(image)})"}, {"messages": tiny.messages([image])}):
        with pytest.raises(Invalid, match=reason):
            pipeline.first(body)
    assert pipeline.first({"inputs": "![](logo.png)"}).pixels is None


def test_language_model_only(saved):
    model = describe(saved, language_model_only=True)
    assert (model.model_config.vision, model.info.image_placeholder) == (None, "")
    assert "--language-model-only" in model.info.no_images_reason


def test_mm_processor_kwargs_change_an_images_tokens(saved):
    assert describe(saved).info.image_family.layout(100, 100).tokens == 64
    assert describe(saved, mm_processor_kwargs='{"max_pixels": 1024}').info.image_family.layout(100, 100).tokens == 16


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"fps": 2}, "has fps, but for this model it can set min_pixels and max_pixels"),
        ({"max_pixels": "many"}, "cannot be served with this --mm-processor-kwargs"),
        ({"max_pixels": 0}, "cannot be served with this --mm-processor-kwargs"),
    ],
)
def test_bad_mm_processor_kwargs_are_refused(saved, kwargs, message):
    with pytest.raises(StartError, match=message):
        describe(saved, mm_processor_kwargs=json.dumps(kwargs))
