"""Keeping the outputs of a checkpointed layer's attention, so that its recompute does not attend again.

That costs about one more copy of the layer's input. torch's selective checkpointing cannot be used, as it needs the
recompute to run exactly the operators of the forward, and here the first layer makes what the others reuse.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from .. import compat


class KeptAttention:
    """For one call of one layer. An output that is not there, as in a second recompute, is computed."""

    def __init__(self) -> None:
        self.outputs: defaultdict[Hashable, deque[object]] = defaultdict(deque)

    def recording(self) -> AbstractContextManager[object]:
        return compat.dispatch_mode(self._record)

    def replaying(self) -> AbstractContextManager[object]:
        return compat.dispatch_mode(self._replay)

    def _record(self, func: Callable[..., Any], types: object, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        output = func(*args, **kwargs)
        if key := _key(func, args, kwargs):
            self.outputs[key].append(compat.tree_map_only(Tensor, Tensor.detach, output))
        return output

    def _replay(self, func: Callable[..., Any], types: object, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if kept := self.outputs.get(_key(func, args, kwargs)):
            return kept.popleft()
        return func(*args, **kwargs)


def _key(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """None unless it is one of torch's attention kernels, and draws no random numbers that later layers count on."""
    if func.namespace != "aten" or "attention" not in func.__name__ or "backward" in func.__name__:
        return None
    named = dict(zip((each.name for each in compat.schema_of(func).arguments), args, strict=False)) | kwargs
    if named.get("dropout_p"):
        return None
    return func, named["query"].shape, named["key"].shape
