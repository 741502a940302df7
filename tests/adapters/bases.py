"""A tiny Llama in each quantised format, made by the real libraries."""

import importlib.util

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

from ..helpers import llama

needs_hqq = pytest.mark.skipif(importlib.util.find_spec("hqq") is None, reason="hqq is not installed")
FORMATS = ["4bit", "4bit nested", "8bit", "torchao", "torchao int4", pytest.param("hqq", marks=needs_hqq)]


def quantised(name, head=False, dtype=torch.float32):
    model = llama(hidden_size=64, intermediate_size=128, head_dim=32).to(dtype)
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and (head or n != "lm_head")]
    if name == "hqq":
        from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

        for path, layer in layers:
            model.set_submodule(
                path, HQQLinear(layer, BaseQuantizeConfig(nbits=4, group_size=32), compute_dtype=dtype, device="cpu")
            )
    if name in ("hqq", "dense"):
        return model
    model.save_pretrained("base")
    skip = [] if head else ["lm_head"]
    if name.startswith("torchao"):
        from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup, quantize_

        if name == "torchao int4":
            quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(16)), lambda module, path: path in dict(layers))
            return model
        config = TorchAoConfig(Int8WeightOnlyConfig(), modules_to_not_convert=skip)
    elif name == "8bit":
        config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skip)
    else:
        options = {
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": dtype,
            "bnb_4bit_use_double_quant": "nested" in name,
        }
        config = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skip, **options)
    return AutoModelForCausalLM.from_pretrained(
        "base", quantization_config=config, device_map="cpu", dtype=dtype
    ).train()
