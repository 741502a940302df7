"""Finding out how a model counts its targets and which layouts leave its output alone, by running it on a few tokens.

A model that fails on a trial input simply does not get that saving.

Same shape, same bits
    In half precision, runs of different shapes differ by rounding that would hide a small leak between sequences. So
    leaks are sought between runs of one shape, which agree to the bit unless something leaks.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from .. import compat
from ..core import Capabilities, Counting, Layout, MixerWay, Origin
from ..modules.parts import configs, input_vocab, narrowest_dtype, text_config, without_peft
from ..modules.sharding import ZERO_3, sharding_of
from ..modules.trial import Traces, switch_off_dropout, trial, trial_ids, without_repeats
from ..ops.agree import Bounds, by_position
from ..ops.tensors import borrowed_randomness, upload
from ..planning.sequences import PACKING_KEYS, LeftPadding, TokenSequence, packed, padded
from ..saving import Record
from ..sequence.attention import LayoutAttention, variable_lengths
from ..sequence.layout import lay_out
from ..sequence.mixers import attention_classes
from ..sequence.prefill import with_start_once
from ..sequence.trunk import Tree, Trunk
from ..utils.distributed import all_agree
from ..utils.patch import swap
from ..utils.system import refusal
from .caches import (
    Way,
    common_start_once,
    each_prompt_once,
    left_padded_prompts,
    probing_mixers,
    repeated_prompts,
    stock_way,
    then_one_token,
)

ROUTER_LOSS = "the router loss depends on which sequences share a batch"
_LENGTHS = (8, 5, 4, 8)  # the last sequence begins as the first does
_PREFIX = 4
_NOT_ALONE = "padding, later tokens or other sequences change this model's output"


def with_limits(found: Capabilities, model: nn.Module) -> Capabilities:
    config = text_config(model)
    if config is None:
        return found
    if getattr(config, "z_loss_coefficient", 0):
        found = replace(found, extra_terms="the z-loss averages over padding", loss_reads_padding=True)
    elif any(getattr(each, "output_router_logits", False) for each in configs(model)):
        found = replace(found, extra_terms=ROUTER_LOSS)
    if any(name.endswith("attn_chunk_length") for name in vars(config)):
        found = replace(found, no_splitting="this model trains only on widths that its attention chunks divide")
    if getattr(config, "attention_chunk_size", None):
        found = replace(found, no_packing="attention is chunked")

    positions = getattr(config, "max_position_embeddings", None)
    if not (isinstance(positions, int) and positions > 0):
        positions = None
    ropes = _rope_settings(config)
    switches = [
        (rope.get("original_max_position_embeddings") if rope["rope_type"] == "longrope" else None) or positions or 0
        for rope in ropes
        if rope["rope_type"] == "longrope" or "dynamic" in rope["rope_type"]
    ]
    lengths = [rope.get("original_max_position_embeddings") for rope in ropes]
    if not ropes or any(positions in buffer.shape for buffer in model.buffers()):
        lengths.append(positions)
    if getattr(config, "attn_temperature_tuning", False):  # it goes by the index in the batch, not by the position
        lengths.append(config.floor_scale - 1)
        switches.append(config.floor_scale - 1)
    return replace(found, widest=min(switches, default=None), longest_pack=min(filter(None, lengths), default=None))


def _rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """One for the model, or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict) and "rope_type" in each]


class Probe:
    """Probes a backbone, whose output is its hidden states.

    `call` runs the model as the trainer would. With `together`, all ranks ask each question at once, and agree.
    """

    def __init__(
        self, model: nn.Module, call: Callable[..., Any], device: torch.device, origin: Origin, together: bool = False
    ) -> None:
        self.model, self.call, self.device, self.origin, self.together = model, call, device, origin, together
        self.ways: dict[type, MixerWay] = {}
        self.attention = LayoutAttention(model, self.ways)
        self.failure: str | None = None
        self.answers: dict[Any, Any] = {}
        self.is_settled = self.is_in_trial = False
        *starts, tail, filler = np.split(
            trial_ids(model, sum(_LENGTHS) - _PREFIX + 1).numpy(), np.cumsum((*_LENGTHS[:3], _LENGTHS[3] - _PREFIX))
        )
        self.sequences = [TokenSequence(ids, ids) for ids in (*starts, np.concatenate([starts[0][:_PREFIX], tail]))]
        self.filler = int(filler[0])  # not the pad token, whose embedding may be zero and hide a leak
        parameters = inspect.signature(type(without_peft(model)).forward).parameters
        pad = getattr(text_config(model), "pad_token_id", None)
        self.found = Capabilities(
            origin,
            stateful=origin.needs_stock_batches,
            pad_id=pad if isinstance(pad, int) and 0 <= pad < (input_vocab(model) or 0) else 0,
            takes_mask="attention_mask" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()),
        )

    def run(self) -> Capabilities | None:
        """What the model can do, or None if it cannot be run on token ids alone."""
        with self._trial() as traces:
            if not self._start():
                return None
            self.found = with_limits(replace(self.found, no_splitting=self.found.stateful, no_packing=None), self.model)
            no_splitting = self.found.no_splitting or (None if self._is_causal() else _NOT_ALONE)
            no_packing = no_splitting or self.found.no_packing or self._why_no_layout()
            if not no_packing:
                self._probe_mixers()
            no_sharing = no_packing or self._why_not_shared()
            if no_sharing and not no_packing and not self._keeps_apart([0]):  # a model that shares also packs
                no_sharing = no_packing = "this model does not keep packed sequences apart"
            no_splitting = no_splitting or (_NOT_ALONE if no_packing and not self._runs_alone() else None)
            self.found = replace(self.found, no_splitting=no_splitting, no_packing=no_packing, no_sharing=no_sharing)
            self._finish()
        stateful = traces.stateful and f"{traces.stateful} keeps state from one forward to the next"
        stateful = (
            self.found.stateful or stateful or ("the model rebuilds itself for some inputs" if traces.rebuilt else None)
        )
        if not self._agree(not stateful):
            why = stateful or "the model keeps state on another rank"
            self.found = replace(self.found, stateful=why, no_splitting=why, no_packing=why, no_sharing=why)
        return self.found

    def _finish(self) -> None:
        """Ask whatever else is always needed."""

    @contextmanager
    def _trial(self) -> Iterator[Traces]:
        """Foreign code runs in train mode, where it may do more."""
        foreign = self.origin.foreign
        if self.is_in_trial:
            yield Traces()
            return
        with without_repeats(self.origin.repeats), trial(self.model, self.device, bool(foreign), foreign) as traces:
            if foreign:
                switch_off_dropout(self.model)
            with swap(self, "is_in_trial", True):
                yield traces

    def _start(self) -> bool:
        inputs = padded(self.sequences, self.filler)
        reference = self._output(inputs)
        if not self._agree(reference is not None):
            return False
        self.reference: Any = reference
        self.found = replace(self.found, dtype=narrowest_dtype(self.model, self.device, self.reference))
        return True

    def _renew_reference(self) -> None:
        """For a question that the data raises later, when the weights may have changed."""
        if not self.together and (reference := self._output(padded(self.sequences, self.filler))) is not None:
            self.reference = reference

    def _agree(self, verdict: bool) -> bool:
        if not self.together:
            return verdict
        return all_agree(verdict, self.device)

    def _bounds(self) -> tuple[float, float]:
        return Bounds.SAME_SHAPE.at(self.found.dtype, self.device), Bounds.ANY_SHAPE.at(self.found.dtype, self.device)

    def _run(self, inputs: dict[str, Any], *contexts: AbstractContextManager[Any]) -> Any:
        """The model's outputs, or None if it cannot take these inputs."""
        inputs = {key: value for key, value in inputs.items() if self.found.takes_mask or key != "attention_mask"}
        with self._trial(), borrowed_randomness(self.device), torch.no_grad(), ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            try:
                return self.call(**upload(inputs, self.device))
            except Exception as error:
                self.failure = refusal(error)
                return None

    def _output(self, inputs: dict[str, Any], *contexts: AbstractContextManager[Any]) -> Tensor | None:
        outputs = self._run({key: value for key, value in inputs.items() if key != "labels"}, *contexts)
        if outputs is None:
            return None
        return self._sample(outputs)

    def _sample(self, outputs: ModelOutput) -> Tensor | None:
        hidden = outputs[0] if isinstance(outputs, dict | tuple) and len(outputs) else None
        if isinstance(hidden, Tensor) and hidden.ndim == 3:
            return hidden
        return None

    def _error(self, got: Tensor | None, order: Sequence[int]) -> float:
        """How far the output for these sequences, laid end to end, is from the reference."""
        expected = torch.cat([self.reference[index, : _LENGTHS[index]] for index in order])
        if got is None:
            return float("inf")
        return by_position(got[0, -len(expected) :], expected)

    def _is_causal(self) -> bool:
        return self._agree(by_position(self.reference[-1, :_PREFIX], self.reference[0, :_PREFIX]) <= self._bounds()[0])

    def _runs_alone(self) -> bool:
        """Whether a sequence's output is blind to right padding and to other sequences. Packing shows that too."""
        got = self._output(padded(self.sequences[2:3], self.filler))
        return self._agree(self._error(got, [2]) <= self._bounds()[1])

    def _why_no_layout(self) -> str | None:
        if why := compat.why_lost(compat.LAYOUTS):
            return why
        if not self.attention.is_available:
            return f"attention is {self.attention.implementation!r}; load the model with attn_implementation='sdpa'"
        if self.attention.mixers.all and sharding_of(self.model) == ZERO_3:
            return "ZeRO-3 would gather a mixer's weights for each of its calls, whose number differs between ranks"
        if not self.found.has_prefix:
            return None
        return "virtual tokens come before each sequence"

    def _probe_mixers(self) -> None:
        mixers = self.attention.mixers.all
        if mixers:
            self._output(padded(self.sequences, self.filler), probing_mixers(mixers, self.ways))
        for kind in dict.fromkeys(map(type, mixers)):
            self.ways[kind] = MixerWay(*map(self._agree, self.ways.get(kind, MixerWay())))
        self.found = replace(self.found, mixers=self.ways)

    def _why_not_shared(self) -> str | None:
        if self._keeps_apart([0, 3]) or self._shares_with_whole_attention():
            return None
        return "this model's output changes when its sequences share tokens"

    def _shares_with_whole_attention(self) -> bool:
        """Whether a hybrid shares prefixes once its attention runs on whole sequences, as a mixer may."""
        on_layout = self.attention
        if not self.ways or on_layout.is_native:
            return False
        ways = self.ways | dict.fromkeys(attention_classes(on_layout.mixers.model), MixerWay(is_attention=True))
        self.attention = LayoutAttention(self.model, ways)
        if self._keeps_apart([0, 3]):
            self.found = replace(self.found, mixers=ways)
            return True
        self.attention = on_layout
        return False

    def _keeps_apart(self, tree: list[int]) -> bool:
        """Whether these sequences, laid out beside two others, give the outputs that they give in a padded batch."""
        for position in (0, self.found.pad_id + 1):  # some models count from after the pad token's id
            self.found = replace(self.found, first_position=position)
            if (first := self._packed([*tree, 1, 2])) is not None:
                break
        same_shape, any_shape = self._bounds()
        # The same tokens again, so that each expert gets as many. See "Same shape, same bits".
        second = self._packed([1, *tree, 2]) if first is not None and same_shape < any_shape else first
        if first is not None and second is not None:  # noqa: SIM102
            if self._agree(max(by_position(first[index], second[index]) for index in first) <= same_shape):
                return True
        self.found = replace(self.found, first_position=0)
        return False

    def _packed(self, order: list[int]) -> dict[int, Tensor] | None:
        """Each sequence's output when they are laid out in this order, if it is the reference's."""
        lengths, depths = [_LENGTHS[index] for index in order], [_PREFIX * (index == 3) for index in order]
        layout, sequences = lay_out(lengths, depths), [self.sequences[index] for index in order]
        inputs = packed(sequences, layout, self.found.counting, self.found.first_position)
        inputs = {name: value for name, value in inputs.items() if name not in ("scored", "repeats", "labels")}
        record = Record()
        inputs, running = inputs | self.attention.inputs(layout), self.attention.running(layout, record)
        if any(depths):
            got = self._scored_output(inputs, torch.from_numpy(np.concatenate(layout.paths)), running)
        else:
            got = self._output(inputs, running)
        self.found = replace(self.found, pads_attention=record.has_padded_attention)
        same = self._agree(self._error(got, order) <= self._bounds()[1])
        if same and got is not None:
            return dict(zip(order, got[0].split(lengths), strict=True))
        return None

    def _scored_output(
        self, inputs: dict[str, Any], scored: Tensor, running: AbstractContextManager[None]
    ) -> Tensor | None:
        got = self._output(inputs, running)
        if got is None:
            return None
        return got[:, scored.to(got.device)]

    def left_padding(self) -> LeftPadding:
        """Asked when the data first has left padding."""
        if "left" not in self.answers and not self.is_settled:
            self._renew_reference()
            sequence, padding = self.sequences[1], 3
            mask = np.pad(np.ones((2, len(sequence)), np.int64), ((0, 0), (padding, 0)))
            fills = np.full(padding, self.filler), self.sequences[0].ids[:padding]
            both = self._output(
                {"input_ids": np.stack([np.append(fill, sequence.ids) for fill in fills]), "attention_mask": mask}
            )
            moved = self._output(padded([replace(sequence, start=padding)], self.filler))
            restart = keep = float("inf")
            same_shape, any_shape = self._bounds()
            if both is not None and not self.found.has_prefix:
                expected, other = both[:, -len(sequence) :]
                if by_position(other, expected) <= same_shape:
                    restart = by_position(self.reference[1, : len(sequence)], expected)
                    if moved is not None:
                        keep = by_position(moved[0], expected)
            # In half precision the bound is wide, so the worse way must also be nearly as good as the better.
            bound = min(any_shape, max(4 * min(keep, restart), same_shape))
            self.answers["left"] = LeftPadding(self._agree(keep <= bound), self._agree(restart <= bound))
        return self.answers.get("left", LeftPadding())

    def separates(self, keys: frozenset[str]) -> bool:
        """Whether the untouched model keeps apart the sequences of a flattened batch that has these keys."""
        if keys not in self.answers and not self.is_settled:
            self._renew_reference()
            layout = lay_out(_LENGTHS[:3])
            extras = variable_lengths(layout) | {"seq_idx": np.repeat(np.arange(3, dtype=np.int32), _LENGTHS[:3])[None]}
            inputs = packed(self.sequences[:3], layout, Counting()) | {key: extras[key] for key in keys}
            del inputs["use_cache"]  # with a cache, the model does not look for the starts of sequences
            packs = not self.found.no_packing and not self.found.first_position
            self.answers[keys] = self._agree(packs and self._error(self._output(inputs), range(3)) <= self._bounds()[1])
        return self.answers.get(keys, False)

    def keeps_prefixes(self) -> bool:
        """Whether sequences give their usual outputs when their first tokens come from an earlier call."""
        if "kept" not in self.answers and not self.is_settled:
            order, sequences = [0, 3, 1], [each.ids for each in self.sequences]
            tree, whole = Tree([sequences[0][: _PREFIX + 1]]), lay_out([_LENGTHS[at] for at in order], [0, _PREFIX, 0])
            forward = partial(self._on_layout, self.call)

            def in_two_calls() -> ModelOutput:
                return Trunk(tree, forward, self.device).run(forward, whole, [sequences[at] for at in order])[0]

            with swap(self, "call", in_two_calls):
                got = self._scored_output({}, torch.from_numpy(np.concatenate(whole.paths)), nullcontext())
            self._renew_reference()
            self.answers["kept"] = self._error(got, order) <= self._bounds()[1]
        return self.answers.get("kept", False)

    def _on_layout(self, call: Callable[..., Any], layout: Layout, ids: dict[str, np.ndarray]) -> Any:
        with self.attention.running(layout, Record()):
            return call(**upload(ids | self.attention.inputs(layout), self.device))

    def prefills_once(self) -> bool:
        """Whether a prompt's cache, copied to the rows that repeat it, gives the next token the same output."""
        return self._prefills(each_prompt_once, repeated_prompts(self.sequences))

    def prefills_a_common_start(self) -> bool:
        """A window would count the padding that this moves into the middle, and the probe is too short to show that."""
        if self.found.no_sharing or self.found.widest or self.attention.slides:
            return False
        return self._prefills(common_start_once, left_padded_prompts(self.sequences, self.filler))

    def continues_a_common_start(self) -> bool:
        """Whether a padded batch gives the same output at every position when its start comes from a cache."""
        if "start" not in self.answers and not (self.is_settled or self.found.no_sharing or self.found.widest):
            shorter = self.sequences[-1].ids[:-2]
            inputs = padded([self.sequences[0], TokenSequence(shorter, shorter)], self.filler)
            call, expected = self.call, self._output(inputs)
            with swap(self, "call", lambda **named: with_start_once(self.model, call, named, _PREFIX)):
                got = self._output(inputs)
            self.answers["start"] = False
            if got is not None and expected is not None:
                self.answers["start"] = by_position(got.flatten(0, 1), expected.flatten(0, 1)) <= self._bounds()[1]
        return self.answers.get("start", False)

    def _prefills(self, way: Way, inputs: dict[str, np.ndarray]) -> bool:
        if way not in self.answers and not self.is_settled:
            outputs = []
            for each in (way, stock_way):
                with swap(self, "call", partial(then_one_token, self.model, self.call, each)):
                    outputs.append(self._output(inputs))
            got, expected = outputs
            self.answers[way] = (
                got is not None and expected is not None and by_position(got[:, 0], expected[:, 0]) <= self._bounds()[1]
            )
        return self.answers.get(way, False)

    def settle(self) -> None:
        """Ask everything now. On several ranks a question cannot wait until one rank's data raises it."""
        if not self.found.no_splitting:
            self.left_padding()
            for keys in (frozenset(), PACKING_KEYS - {"seq_idx"}, PACKING_KEYS, frozenset({"seq_idx"})):
                self.separates(keys)
        self.is_settled = True
