"""Sharing through the multimodal classes: text alone, the text before an image, and an image in several rows."""

from functools import partial

import pytest
import torch
import transformers

from ..helpers import arguments, assert_step_matches, collate, distinct, llama, make_trainer, shared_rows, with_lora
from ..zoo import tiny_config, tiny_model
from .test_unpad import IMAGE, NEVER_KEPT, TOWER, VLMS, compare, one_pass


def gemma4():
    text = tiny_config("gemma4_text", sliding_window=6, num_kv_shared_layers=2, layer_types=SLIDING, global_head_dim=16)
    return transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config(text_config=text)), None


def mistral3():
    vision, text = TOWER | {"model_type": "pixtral"}, tiny_config("mistral", sliding_window=None)
    config = transformers.Mistral3Config(vision_config=vision, text_config=text, image_token_index=IMAGE)
    return transformers.Mistral3ForConditionalGeneration(config), None


SLIDING = ["sliding_attention", "full_attention"] * 2
CLASSES = VLMS | {"gemma4": gemma4, "mistral3": mistral3}


def built(name):
    torch.manual_seed(0)
    return CLASSES[name]()


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral3", "qwen3-vl"])
def test_text_alone_is_shared_as_on_llama(name):
    rows = shared_rows()
    options = {"checkpointing": {}, "learning_rate": 0.0}
    trainer = compare(lambda: with_lora(built(name)[0]), one_pass, rows, options=options)
    assert trainer.seen == distinct(rows) + NEVER_KEPT
    plan = assert_step_matches(built(name)[0], rows, tolerance=1e-4).plan
    assert plan.counts.computed_positions == distinct(rows)


def with_images(extras, pairs, collate_rows):
    """Neighbouring rows get the same image if they are `pairs`."""

    def collator(rows):
        batch = collate_rows(rows)
        batch |= extras(batch["input_ids"])
        if pairs:
            pixels = batch["pixel_values"].unflatten(0, (len(rows), -1))
            pixels[1::2] = pixels[::2]
        return batch

    return collator


def image_loss(trainer, model, inputs):
    return model(**inputs).loss.square()


def image_rows():
    start = [9, 10, 11, 12, 13, *[IMAGE] * 4, 14, 15]
    rows = [start + list(range(20 + 10 * index, 23 + 11 * index)) for index in range(4)]
    return [{"input_ids": ids, "labels": [-100] * len(start) + ids[len(start) :]} for ids in rows] * 2


@pytest.mark.parametrize("pairs", [True, False])
@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen3-vl"])
def test_the_text_before_an_image_is_shared_and_so_is_the_same_image(name, pairs):
    collator = with_images(built(name)[1], pairs, collate)
    trainer = compare(lambda: built(name)[0], image_loss, image_rows(), collator=collator)
    answers = sum(len(row["input_ids"]) - 11 for row in image_rows()[:4])
    assert trainer.seen == 2 * (5 + 6 * (2 if pairs else 4) + answers)


def test_verify_counts_the_positions_that_the_language_model_computes():
    model, extras = built("llava")
    result = make_trainer(model, image_rows(), collator=with_images(extras, True, collate)).verify()
    assert result.ok and result.lean.positions < 0.8 * result.stock.positions


def test_images_behind_a_projection_of_zeros_are_told_apart():
    def build():
        model = built("gemma3")[0]
        model.model.multi_modal_projector.mm_input_projection_weight.data.zero_()
        return model

    compare(build, image_loss, image_rows(), collator=with_images(built("gemma3")[1], False, collate))


@pytest.mark.parametrize("build", [llama, lambda: built("gemma3")[0], lambda: tiny_model("lfm2")])
def test_left_padding_does_not_keep_prefixes_apart(build):
    rows = [row | {"labels": [-100, *row["labels"][1:]]} for row in shared_rows()]
    trainer = compare(build, one_pass, rows, collator=partial(collate, side="left"))
    assert trainer.seen == distinct(rows) + NEVER_KEPT


@pytest.mark.parametrize("pairs", [True, False])
def test_different_images_of_one_token_behind_a_projector_of_zeros_are_not_shared(pairs):
    torch.manual_seed(0)
    vision = TOWER | {"model_type": "clip_vision_model", "patch_size": 8}
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config, image_token_index=IMAGE)
    model = transformers.LlavaForConditionalGeneration(config)
    torch.nn.init.zeros_(model.model.multi_modal_projector.linear_2.weight)
    rows = [{key: values[:6] + values[9:] for key, values in row.items()} for row in image_rows()]
    collator = with_images(built("llava")[1], pairs, collate)
    assert_step_matches(model, rows, collator, 1e-4, args=arguments(8, 1))
