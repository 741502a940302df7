"""What a saved adapter knows of its base: how that was loaded, and enough to prove a rebuilt model the same.

PEFT's config names the base, and nothing more. The note stands under `auto_mapping`, which is PEFT's field for finding
the base, and whose other keys PEFT and vLLM ignore.

A fingerprint of a model's frozen weights that survives another device's rounding, and says which weights differ. Each
weight is reduced to its norm and to one product `u @ weight @ v` with fixed vectors. Those are summed over the layers,
so there are two numbers for each kind of weight.

A model's outputs on a few made-up tokens, by which a rebuilt or an exported model is shown to be the trained one.
"""

import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import compat
from ..adapters.prepare import adapters_of
from ..layers.experts import expert_forwards, outermost
from ..layers.forwards import installed
from ..modules.forwards import is_offloaded
from ..modules.parts import (
    dense_weight,
    holding,
    input_embeddings,
    is_causal_lm,
    is_quantised,
    keep_4bit_trainable,
    narrowest_dtype,
    own_class,
    streamer_of,
    without_peft,
)
from ..modules.sharding import reshard, sharding_of
from ..modules.trial import dithered, trial, trial_ids
from ..ops.agree import REBUILT_NOISE_MARGIN, Bounds
from ..ops.tensors import autocast, rounds_like_half
from ..utils.nf4 import NF4Stack
from ..utils.system import raise_machine_fault
from .merge import is_adapted, whole, without_wrapper
from .source import hub_place, provenance_of

_BLOCK = 1 << 20  # elements that are widened at a time
Fingerprint = dict[str, str]  # for each kind of weight, its product and its norm
_TOKENS, _COLUMNS = 24, 8
CONFIG = "adapter_config.json"
NOTE = "base_model_loading"
Note = dict[str, Any]


@torch.no_grad()
def fingerprint(base: nn.Module, dtype: torch.dtype) -> Fingerprint:
    """The fingerprint of the frozen kinds of weight, as they are in `dtype`. Sharded ranks call this together."""
    sums: dict[str, list[list[float]]] = defaultdict(list)
    trained, streamer = set(), streamer_of(base)
    for name, weight, trains in _weights(base, ""):
        if trains:
            trained.add(_kind(name))
            continue
        for block in _sketches(name, weight, dtype):
            sums[_kind(name)].append(block)
            if streamer is not None and not re.search(r"\.\d+\.", name):  # the embeddings or the head
                streamer.drop_pages()
    return {kind: _text(blocks) for kind, blocks in sums.items() if kind not in trained}


@torch.no_grad()
def digest(tensors: Mapping[str, Tensor]) -> str:
    """The same two numbers for a whole adapter. Its names do not count, as PEFT converts some."""
    return _text([block for tensor in tensors.values() for block in _sketches("", tensor, torch.float32)])


def differs(got: str | None, expected: str, is_quantised: bool = False) -> bool:
    if got is None:
        return True
    (product, norm), (other_product, other_norm) = (map(float, text.split()) for text in (got, expected))
    gap = max(abs(product - other_product), abs(norm - other_norm))
    return gap > Bounds.FINGERPRINT.where(is_quantised) * other_norm


def _kind(name: str) -> str:
    return re.sub(r"\.\d+(?=\.)", ".*", name)


def _text(pairs: Sequence[list[float]]) -> str:
    product, squares = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
    return f"{product:.9g} {math.sqrt(squares):.9g}"


def _sketches(name: str, weight: Tensor, dtype: torch.dtype) -> Iterator[list[float]]:
    """For each block of rows, the product and the sum of squares.

    They are plain numbers, since a small tensor that is kept from each block pins that block's freed room in the heap.
    """
    if not weight.numel() or not weight.is_floating_point():
        return
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    width = weight.shape[-1] if weight.ndim else 1
    right = torch.randn(width, generator=generator, device="cpu")
    for matrix in map(weight.__getitem__, range(len(weight))) if weight.ndim > 2 else [weight]:  # expert by expert
        rows = matrix.reshape(-1, width)
        left = torch.randn(len(rows), generator=generator, device="cpu").to(rows.device)
        step = max(1, _BLOCK // width)
        for part, block in zip(left.split(step), rows.split(step), strict=True):
            block = block.to(dtype).float().nan_to_num(0, 0, 0)
            products = (block * right.to(block.device)).sum(1)  # a matmul could round to TF32
            yield torch.stack([(products * part).sum(), block.norm(dim=1).square().sum()]).tolist()


def _weights(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor, bool]]:
    """Each dense or dequantised weight without its adapter, under its plain name, and whether it trains."""
    while is_adapted(module := without_wrapper(module)):
        module = module.get_submodule("base_layer")
    dequantised = dense_weight(module)
    with align_module_device(module, "cpu") if is_offloaded(module) else nullcontext():
        for name, weight in compat.own_parameters(module).items():
            if isinstance(weight, NF4Stack):
                yield prefix + name, weight, False
            elif weight is not None and not is_quantised(weight):
                yield prefix + name, whole(weight), weight.requires_grad
            elif weight is not None and dequantised is not None:
                yield prefix + name, dequantised(), False
    for name, child in compat.own_children(module).items():
        if child is not None:
            with holding(without_wrapper(child)):
                yield from _weights(child, f"{prefix}{name}.")


class Outputs(NamedTuple):
    values: Tensor  # a few columns at each position
    is_rough: bool  # they were computed in half precision or on quantised weights


@torch.no_grad()
def outputs_of(model: nn.Module) -> Outputs | None:
    """None if the model does not run on token ids alone. With sharded weights, all ranks call this together."""
    embeddings, streamer, is_sharded = input_embeddings(model), streamer_of(model), bool(sharding_of(model))
    if embeddings is None:
        return None
    device = streamer.device if streamer is not None else next(embeddings.parameters()).device
    if device.type == "meta":  # accelerate's hooks then move the inputs
        device = torch.device("cpu")
    ids = trial_ids(model, _TOKENS).to(device)[None]
    # Without the instance's own forward, in which accelerate has turned autocast on.
    call: Callable[..., Any] = model if is_sharded else type(model).forward.__get__(model)
    experts = installed(expert_forwards(outermost(model)))  # PEFT's way would copy them all
    with trial(model, device), autocast(device, None), experts:
        keep_4bit_trainable(model)
        torch.default_generator.manual_seed(0)
        try:
            outputs = call(input_ids=ids, attention_mask=torch.ones_like(ids))
        except Exception as error:
            raise_machine_fault(error)
            return None
    if is_sharded:
        reshard(model)
    tensors = [each for each in compat.tree_leaves(outputs) if isinstance(each, Tensor)]
    result = next((each for each in tensors if each.ndim > 1), None)  # a router loss may come first
    if result is None or not result.isfinite().any():
        return None
    rows = result.reshape(-1, result.shape[-1])
    values = rows[:, :: max(1, rows.shape[-1] // _COLUMNS)].float().cpu().nan_to_num(0, 0, 0)
    is_rough = is_sharded or rounds_like_half(narrowest_dtype(model, device), device)
    return Outputs(values, is_rough or any(map(is_quantised, model.parameters())))


def difference_from(expected: Outputs, model: nn.Module) -> float | None:
    """How far the model's outputs are from the expected ones, or None if that is no more than rounding."""
    got = outputs_of(model)
    if got is None or got.values.shape != expected.values.shape:
        return float("inf")
    is_rough = got.is_rough or expected.is_rough
    error = _outputs_error(got.values, expected.values)
    if error <= Bounds.REBUILT.where(is_rough):
        return None
    if not is_rough:
        return error
    with dithered(model, torch.bfloat16):
        noisy = outputs_of(model)
    if noisy is not None and error <= REBUILT_NOISE_MARGIN * _outputs_error(noisy.values, got.values):
        return None
    return error


def _outputs_error(got: Tensor, expected: Tensor) -> float:
    """At the median position, since rounding may flip a choice of expert at a few."""
    size = expected.norm(dim=1).mean().clamp(min=1e-6)
    return float((got - expected).norm(dim=1).median() / size)


def note_base(model: nn.Module, proof: Note | None = None) -> None:
    """Put the note into the adapters' configs, from where `save_pretrained` writes it."""
    base = without_peft(model)
    if isinstance(base, PreTrainedModel):
        for name, config in adapters_of(model).items():
            config.auto_mapping = _mapping(model, name, proof or {})
            if config.task_type is None and is_causal_lm(model) and base.can_generate():
                config.task_type = "CAUSAL_LM"  # without one, PEFT writes its own `auto_mapping`


def note_base_in(folder: Path, model: nn.Module, proof: Note) -> None:
    """Put the note into the configs that have just been saved there."""
    if isinstance(without_peft(model), PreTrainedModel):
        for name in adapters_of(model):
            file = folder_of_adapter(folder, name) / CONFIG
            if file.is_file():
                fields = json.loads(file.read_text(encoding="utf-8")) | {"auto_mapping": _mapping(model, name, proof)}
                file.write_text(json.dumps(fields, indent=2, sort_keys=True), encoding="utf-8")


def folder_of_adapter(folder: Path, name: str) -> Path:
    if not (folder / name / CONFIG).is_file():
        return folder
    return folder / name


def proof_of(model: nn.Module, is_for_later: bool = False) -> Note:
    """Sharded ranks call this together. The adapter may change before a proof that `is_for_later` is saved."""
    base, configs = without_peft(model), adapters_of(model).values()
    if not configs or not isinstance(base, PreTrainedModel) or any(each.is_prompt_learning for each in configs):
        return {}
    if compat.why_lost(compat.EVERYTHING):
        return {}
    proof: Note = {"fingerprint": fingerprint(base, _dtype_of(base))}
    if (outputs := outputs_of(model)) is not None:
        rows = [" ".join(f"{value:.6g}" for value in row) for row in outputs.values.tolist()]
        proof |= {"outputs": rows, "outputs_are_rough": outputs.is_rough}
    if is_for_later:
        proof["adapter"] = digest_of(model, active_adapters(model)[0])
    return proof


def digest_of(model: nn.Module, name: str) -> str:
    return digest({key: tensor for key, tensor in model.state_dict().items() if name in key.split(".")})


def noted_outputs(note: Note) -> Outputs:
    return Outputs(torch.tensor([list(map(float, row.split())) for row in note["outputs"]]), note["outputs_are_rough"])


def active_adapters(model: Any) -> list[str]:
    return list(model.active_adapters() if callable(model.active_adapters) else model.active_adapters)


def _dtype_of(base: PreTrainedModel) -> torch.dtype:
    """The dtype in which the base has to be loaded. A quantised one's dense weights may have been widened since."""
    if getattr(base.config, "quantization_config", None) and base.config.dtype:
        return base.config.dtype
    return frozen_dtype(base)


def frozen_dtype(base: PreTrainedModel) -> torch.dtype:
    """The dtype of the first frozen matrix, since weights that train may be master weights in fp32."""
    matrices = (each for each in base.parameters() if not is_quantised(each) and each.ndim > 1)
    return next((each.dtype for each in matrices if not each.requires_grad), base.dtype)


def _mapping(model: nn.Module, name: str, proof: Note) -> Note:
    base, active = without_peft(model), active_adapters(model)
    settings = getattr(base.config, "quantization_config", None)
    if settings is not None and not isinstance(settings, dict):
        settings = settings.to_dict()
    known = provenance_of(base)
    config = json.loads(base.config.to_json_string())
    config.pop("quantization_config", None)
    note = {
        "dtype": str(_dtype_of(base)).removeprefix("torch."),
        "quantization_config": json.loads(json.dumps(settings, default=str)),
        "quantised_experts": any(isinstance(each, NF4Stack) for each in (*base.parameters(), *base.buffers())),
        "quantised_by_hand": settings is None and any(map(is_quantised, base.parameters())),
        "hub": hub_place(known.folder),
        "config": config,
        "attention": plain_attention(base),
        "chat_template": known.chat_template,
        "active_with": [each for each in active if each != name] if name in active else [],
        **(proof if active == [name] else {key: proof[key] for key in proof.keys() & {"fingerprint"}}),
    }
    kind = own_class(base)
    return {"base_model_class": kind.__name__, "parent_library": kind.__module__, NOTE: note}


def plain_attention(base: PreTrainedModel) -> str:
    """An implementation that runs anywhere and computes the same. Only `sdpa` leaves out a softcap."""
    names = set(map(compat.attention_name, (base.config, base.config.get_text_config())))
    if names == {"sdpa"}:
        return "sdpa"
    return "eager"
