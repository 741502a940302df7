"""The trunks of one step: which call gets which, and when their backward runs.

The step says which calls it expects, and one tree is planned for them. Each state of a model that meets the tree gets a
trunk of its own, so a reference pass with the adapters off never reads the policy's rows. A call that matches nothing
runs as usual, so a wrong guess costs only time.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from .. import compat
from ..core import MemoryPolicy
from ..modules.parts import configs
from ..ops.twins import Watch
from ..sequence.trunk import Backward, Tree, Trunk
from ..utils import system
from ..utils.patch import swap

_MOST_STATES = 4
_PLAIN = (bool, int, float, str, type(None))
_NOT_OF_THE_RESULT = {"gradient_checkpointing", "use_cache", compat.ATTENTION_NAME}


class KeptPrefixes:
    """`plan` gives the tree for the calls that are to come, and is asked when the first of them is made."""

    def __init__(self, plan: Callable[[], Tree | None]) -> None:
        self.plan = plan
        self.policy: MemoryPolicy | None = None  # of the trunk, if its room was set aside before the packs were planned
        self.states: list[tuple[object, Trunk | None]] = []
        self.sequences = 0  # that have added to the trunks' gradients
        self.is_stale = False  # a weight has changed, so the trunks serve no further call

    @cached_property
    def tree(self) -> Tree | None:
        return self.plan()

    @property
    def trunks(self) -> list[Trunk]:
        return [trunk for _, trunk in self.states if trunk is not None]

    def kept_lengths(self, sequences: Sequence[np.ndarray]) -> list[int]:
        if self.is_stale or self.tree is None:
            return [0] * len(sequences)
        return [len(self.tree.match(ids)) for ids in sequences]

    def trunk_for(self, state: object, build: Callable[[Tree], Trunk]) -> Trunk | None:
        for known, trunk in self.states:
            if known == state:
                return trunk
        if len(self.states) == _MOST_STATES or self.tree is None:
            return None
        try:
            trunk = build(self.tree)
        except (RuntimeError, MemoryError) as error:
            if not system.is_out_of_memory(error) and not isinstance(error, NotImplementedError):
                raise
            trunk = None
        self.states.append((state, trunk))
        return trunk

    def backward(self, stock: Callable[[Tensor], object], loss: Tensor, is_last: bool) -> object:
        """The step's own backward pass. The last one also goes through the trunks that its loss has not read."""
        is_last = is_last or self.is_stale
        with ExitStack() as stack:
            for trunk in self.trunks:
                if trunk.is_frozen:  # the earlier passes count for those weights, and this one does not
                    trunk.catch_up()
                    continue
                stack.enter_context(swap(trunk, "backward", Backward.LAST if is_last else Backward.EARLIER))
                if is_last and trunk.root is not None:
                    loss = loss + trunk.root.to(loss)
            return stock(loss)

    def catch_up(self) -> None:
        """Complete the gradients so far. Another thread does it, since autograd is off inside a watched operator."""
        for trunk in self.trunks:
            if trunk.sums:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(trunk.catch_up).result()

    def before_change(self) -> None:
        """The weights are about to change, after which the trunks are of no use."""
        self.catch_up()
        self.is_stale = True

    def release(self) -> None:
        for trunk in self.trunks:
            trunk.release()
        self.states = []

    def listen(self, watch: Watch, backbone: nn.Module) -> None:
        """To an objective that may read the gradients so far, or change the backbone's weights in place."""
        tensors = filter(_has_storage, chain(backbone.parameters(), backbone.buffers()))
        storages = {tensor.untyped_storage() for tensor in tensors}

        def before_write(storage: UntypedStorage) -> None:
            if storage in storages:
                self.before_change()

        watch.listeners.append(before_write)
        watch.gradient_listeners.append(self.catch_up)


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def state_of(backbone: nn.Module, is_known: bool) -> list[object]:
    """All that the backbone's result depends on, beside its inputs. A known objective only switches adapters."""
    state: list[object] = [backbone, torch.is_grad_enabled()]
    for kind in ("cpu", "cuda"):
        state += torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    if is_known:
        adapted: Any = [
            each for each in backbone.modules() if isinstance(getattr(each, "disable_adapters", None), bool)
        ]
        return [*state, backbone.training, *((each.disable_adapters, *each.active_adapters) for each in adapted)]
    state += [_identity(weight) for _, _, weight in weights_of(backbone)]
    return [*state, *map(_settings, chain(backbone.modules(), configs(backbone)))]


def weights_of(backbone: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Each parameter and buffer, with its module's table and its name there."""
    tables = [own(module) for module in backbone.modules() for own in (compat.own_parameters, compat.own_buffers)]
    return [(table, name, weight) for table in tables for name, weight in table.items() if weight is not None]


def _identity(tensor: Tensor) -> tuple[int, bool]:
    return tensor.data_ptr() if _has_storage(tensor) else 0, tensor.requires_grad


def _settings(owner: object) -> dict[str, object]:
    """Its plain attributes, and the plain contents of its lists and dicts."""
    settings: dict[str, object] = {}
    for name, value in vars(owner).items():
        if isinstance(value, _PLAIN):
            settings[name] = value
        elif value.__class__ in (list, tuple, dict) and value:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            settings[name] = [item for item in items if isinstance(item[1], _PLAIN)]
    return {name: value for name, value in settings.items() if name not in _NOT_OF_THE_RESULT}
