"""The saving that fuses RMS norms, gated MLPs and rotary embeddings.

Finding a model's RMS norms, and running them through the one that saves only its input. Each modelling file has its own
class for this. One is recognised by what it computes: a trial compares its output and gradients with the formula's.

Rotary embeddings
    Running an attention layer's rotary embedding through the fused one. transformers gives each attention layer its own
    wrapper of `apply_rotary_pos_emb`, so that a kernel can take its place. The function is recognised by what it
    computes, for each shape of head and of angles that it is called with.
"""

from collections.abc import Collection, Hashable
from contextlib import AbstractContextManager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat
from ..core import Capabilities, RunContext
from ..modules.forwards import computes_as_its_class, has_class_forward, is_offloaded
from ..modules.sharding import is_plain_parameter, sharding_of, whole_shape
from ..modules.trial import plain_settings, settings_of, trial
from ..ops.agree import Bounds, worst_of
from ..ops.kernel_choice import rotate_for
from ..ops.tensors import autocast_dtype
from ..ops.torch_kernels import Formula, Rotation, rms_norm, rope, torch_rotate
from ..plan import counted
from ..saving import Counts, Decision, Record, Saving, Switch, switched_off
from ..utils.patch import swap_item
from .forwards import FusedForward, installed, mark_recomputable
from .gated_mlp import FusedMlp, find_mlps
from .lora import why_layers_stay

Norms = list[tuple[nn.Module, Formula]]
_HOST = torch.device("cpu")


def find_norms(model: nn.Module) -> Norms:
    known: dict[Any, Formula | None] = {}
    norms = []
    for module in model.modules():
        weights = {name: weight for name, weight in compat.own_parameters(module).items() if weight is not None}
        weight = weights.pop("weight", None)
        simple = weight is None or (
            is_plain_parameter(weight) and len(whole_shape(weight)) == 1 and weight.itemsize <= 4
        )
        if weights or not simple or compat.own_children(module) or compat.own_buffers(module):
            continue
        epsilons = [value for value in vars(module).values() if type(value) is float and 0 < value < 0.01]
        if not epsilons or not computes_as_its_class(module) or is_offloaded(module):
            continue
        width = None if weight is None else whole_shape(weight)[0]
        key = type(module), width, settings_of(module)
        if key not in known:
            known[key] = _formula(module, width, epsilons)
        if (formula := known[key]) is not None:
            norms.append((module, formula))
    return norms


def _formula(module: nn.Module, own_width: int | None, epsilons: list[float]) -> Formula | None:
    generator, width = torch.Generator().manual_seed(0), own_width or 24
    with _HOST, torch.enable_grad(), torch.autocast("cpu", enabled=False):
        scales = torch.tensor([1e-4, 1e-2, 1.0, 1e3])[:, None]  # small enough for epsilon to show
        x = (torch.randn(2, 4, width, generator=generator).add_(0.5) * scales).requires_grad_()
        weight = None if own_width is None else torch.randn(width, generator=generator).requires_grad_()
        upstream = torch.randn(x.shape, generator=generator)

        def results(output: Tensor) -> list[Tensor]:
            d_x, *d_weight = torch.autograd.grad(output, [x] if weight is None else [x, weight], upstream)
            return [*output.transpose(0, 1), *d_x.transpose(0, 1), *d_weight]  # each scale by itself

        expected = []
        for training in (False, True):
            try:
                with trial(module, _HOST, training), swap_item(compat.own_parameters(module), "weight", weight):
                    expected.append(results(type(module).forward(module, x)))
            except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):  # it is something else
                return None
        for formula in (Formula(epsilon, offset) for epsilon in epsilons for offset in (0.0, 1.0)):
            got = results(rms_norm(x, weight, formula))
            if all(worst_of(got, each) <= Bounds.FORMULA.exact for each in expected):
                return formula
    return None


def fused_norms(norms: Norms, record: Record | None = None) -> AbstractContextManager[None]:
    return installed(norm_forwards(norms), record)


def norm_forwards(norms: Norms) -> list["FusedNorm"]:
    formulas: dict[Hashable, Formula] = {}
    return [FusedNorm(module, formula, formulas) for module, formula in norms]


class FusedNorm(FusedForward):
    """`formulas` is shared by a model's norms, and adds the dtype that each class returns for each kind of input."""

    def __init__(self, module: nn.Module, formula: Formula, formulas: dict[Hashable, Formula]) -> None:
        super().__init__(module)
        self.formula, self.formulas = formula, formulas
        self.is_sharded = bool(sharding_of(module))

    def __call__(self, *args: Any, **kwargs: object) -> Tensor:
        weight = compat.own_parameters(self.module).get("weight")
        x = args[0] if len(args) == 1 and not kwargs and not self.is_outdated() else None
        if x is None or x.itemsize > 4 or not x.numel() or (weight is not None and x.shape[-1] != weight.shape[0]):
            return self.run_stock(*args, **kwargs)
        code = getattr(self.stock, "__func__", None)
        key = code, self.formula, x.dtype, None if weight is None else weight.dtype, autocast_dtype(x.device)
        if key not in self.formulas:
            with torch.no_grad():
                self.formulas[key] = self.formula._replace(dtype=self.run_stock(x[(slice(1),) * (x.ndim - 1)]).dtype)
        formula = self.formulas[key]
        output = rms_norm(x, weight, formula)
        if torch.is_grad_enabled():
            if self.is_sharded and weight is not None:  # it may be released before its readers' backward
                weight = weight.detach().clone()
            mark_recomputable(output, partial(rms_norm, formula=formula), x, weight)
        self.record.counts.norms.add(id(self.module))
        return output


class _RopeForm(NamedTuple):
    rotation: Rotation
    dtype: torch.dtype  # of the output


def rope_forwards(model: nn.Module, foreign: Collection[nn.Module] = ()) -> list["FusedRope"]:
    forms: dict[object, _RopeForm | None] = {}
    modules = [module for module in model.modules() if module not in foreign]
    wrappers = [compat.kernel_functions(module).get("rotary_pos_emb") for module in modules]
    return [FusedRope(each, forms) for each in wrappers if each is not None and computes_as_its_class(each)]


class FusedRope(FusedForward):
    """`forms` is shared by a model's layers, and holds what the trials have found."""

    def __init__(self, wrapper: nn.Module, forms: dict[object, _RopeForm | None]) -> None:
        super().__init__(wrapper)
        self.forms = forms
        self.has_hub_kernel = not has_class_forward(wrapper)
        self.replacement = MethodType(self, wrapper)  # the `kernels` library expects a bound method

    def __call__(self, wrapper: nn.Module, *args: Any, **kwargs: object) -> Any:
        if kwargs or len(args) != 4 or not _are_usual(*args):
            return self.run_stock(*args, **kwargs)
        query, key, cos, sin = args
        kind = type(wrapper), query.shape[-1], cos.shape[-1], query.dtype, cos.dtype
        if kind not in self.forms:
            self.forms[kind] = _rope_form(wrapper, *kind[1:])
        form, rotate = self.forms[kind], rotate_for(query)
        if form is None or (rotate is torch_rotate and self.has_hub_kernel):
            return self.run_stock(*args)
        self.record.counts.rotary_embeddings.add(id(wrapper))
        return rope(query, key, cos, sin, *form, rotate)


def _are_usual(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not all(type(x) is Tensor for x in (query, key, cos, sin)) or (query.ndim, key.ndim, cos.ndim) != (4, 4, 3):
        return False
    batch, _, tokens, width = query.shape
    fit = key.shape == (batch, key.shape[1], tokens, width) and cos.shape[:2] in ((1, tokens), (batch, tokens))
    alike = (
        key.dtype == query.dtype and sin.dtype == cos.dtype and sin.shape == cos.shape and cos.device == query.device
    )
    return fit and alike and query.itemsize <= 4 and query.numel() > 0 and not (cos.requires_grad or sin.requires_grad)


def _rope_form(
    wrapper: nn.Module, width: int, angles: int, dtype: torch.dtype, angle_dtype: torch.dtype
) -> _RopeForm | None:
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 3, 5, width), (2, 1, 5, width), (2, 5, angles), (2, 5, angles)
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        operands = [torch.randn(shape, generator=generator) for shape in shapes]
        narrowed = [x.to(each) for x, each in zip(operands, (dtype, dtype, angle_dtype, angle_dtype), strict=True)]
        try:
            expected = type(wrapper).forward(wrapper, *operands)
            output_dtype = type(wrapper).forward(wrapper, *narrowed)[0].dtype
        except (RuntimeError, TypeError, ValueError, IndexError):  # it is something else
            return None
        for rotation in (Rotation(angles // 2, angles // 2), Rotation(angles, 0)):
            if rotation.half + rotation.second != angles or 2 * rotation.half > width:
                continue
            got = rope(operands[0], operands[1], operands[2], operands[3], rotation, torch.float32, torch_rotate)
            if worst_of(got, expected) <= Bounds.FORMULA.exact:
                return _RopeForm(rotation, output_dtype)
    return None


class FusedLayers(Saving):
    name = Switch.FUSED_LAYERS

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        config = context.config
        if config.fused_layers is None and not config.fused_lora:
            self.obstacle = "it follows fused_lora=False; set fused_layers=True to turn it on"
        else:
            self.obstacle = switched_off(self.name) if config.fused_layers is False else why_layers_stay(context)
        self.model, self.foreign = model, capabilities.origin.around_foreign
        self._find()
        if not (self.obstacle or self.norms or self.mlps):
            self.obstacle = "the model has no plain RMS norm or gated MLP, or has other code in place of their forwards"

    def _find(self) -> None:
        norms, mlps = ([], []) if self.obstacle else (find_norms(self.model), find_mlps(self.model))
        self.norms = [(module, formula) for module, formula in norms if module not in self.foreign]
        self.mlps = [(module, form) for module, form in mlps if module not in self.foreign]
        self.forwards: list[FusedForward] = [
            *norm_forwards(self.norms),
            *(FusedMlp(module, form) for module, form in self.mlps),
        ]
        activations = [
            child for mlp, form in self.mlps for name, child in mlp.named_children() if name not in form.names
        ]
        modules = [*(forward.module for forward in self.forwards), *activations]
        self.settings = [(vars(module), name, value) for module in modules for name, value in plain_settings(module)]
        if not self.obstacle:
            self.forwards += rope_forwards(self.model, self.foreign)

    def installed(self, record: Record) -> AbstractContextManager[None]:
        if any(attributes.get(name) is not value for attributes, name, value in self.settings):
            self._find()  # a callback has changed an epsilon, a dropout rate or the like
        return installed(self.forwards, record)

    def status(self, counts: Counts) -> dict[str, Decision]:
        if not counts.runs:
            return {self.name: Decision(True, f"{len(self.norms)} RMS norms and {len(self.mlps)} gated MLPs found")}
        norms, mlps = len(counts.norms), len(counts.mlps)
        text = f"{norms} of {len(self.norms)} RMS norms and {mlps} of {len(self.mlps)} gated MLPs fused"
        if norms < len(self.norms) or mlps < len(self.mlps):
            text += "; the others did not run, or have hooks, kernels or unfused adapters"
        if ropes := len(counts.rotary_embeddings):
            text += f"; so is the rotary embedding of {counted(ropes, 'layer')}"
        return {self.name: Decision(bool(norms or mlps), text)}
