import pytest
import torch

from lean_trainer.layers.forwards import installed
from lean_trainer.layers.fused import rope_forwards
from lean_trainer.saving import Record

from ..helpers import assert_same, gradients
from ..zoo import tiny_model


@pytest.mark.parametrize(
    ("model_type", "shape", "is_fused"),
    [
        ("llama", {}, True),
        ("qwen3", {"num_attention_heads": 4}, True),
        ("gpt_oss", {}, True),  # it gives each angle once
        ("ernie4_5", {}, False),  # it rotates neighbouring values
    ],
)
def test_the_rotary_embedding_is_fused_where_it_is_the_usual_one(model_type, shape, is_fused):
    model, ids, record = (
        tiny_model(model_type, num_hidden_layers=2, **shape),
        torch.arange(10, 34).view(2, 12),
        Record(),
    )
    model(ids, labels=ids).loss.backward()
    expected = gradients(model)
    model.zero_grad()
    with installed(rope_forwards(model), record):
        model(ids, labels=ids).loss.backward()
    assert_same(gradients(model), expected)
    assert len(record.counts.rotary_embeddings) == 2 * is_fused
