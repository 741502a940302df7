"""A gradient that is summed off the device, and the tensor that stands for it in `parameter.grad`.

Any operation on that tensor reads the true gradient, and any change is written back, so callbacks need know nothing of
it. What every step does has a fast rule, which moves no byte twice: autograd's addition sends the new part to the sum,
the norm is taken as the first part leaves, and clipping and loss scaling only change a factor.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .. import compat
from .movers import Copier, Mapper, slice_bytes
from .store import Home

aten = torch.ops.aten


class Sum:
    """The gradient is the `home`, which is in fp32 at least, times the `factor`."""

    def __init__(self, home: Home, mover: Mapper | Copier, first: Tensor) -> None:
        self.home, self.mover, self.device = home, mover, first.device
        self.replace(first)

    def replace(self, values: Tensor) -> None:
        self.factor: Tensor | None = None
        self.known_norm: Tensor | None = torch.linalg.vector_norm(values, dtype=self.home.tensor.dtype)  # of the home
        self._send(values, adds=False)

    def add(self, values: Tensor) -> None:
        if self.factor is not None:
            self.replace(self.read(values.device).add_(values))
            return
        self.known_norm = None
        self._send(values, adds=True)

    def _send(self, values: Tensor, adds: bool) -> None:
        if values.device != self.device:
            self.mover.settle()
            self.home.write(values, adds)
            return
        for home, part in self._slices(values):
            self.mover.send(home, part, adds)

    def _slices(self, values: Tensor) -> Iterator[tuple[Home, Tensor]]:
        whole = self.home.tensor
        rows = max(1, slice_bytes(self.device) // whole[0].nbytes)
        return zip(map(self.home.within, whole.split(rows)), values.split(rows), strict=True)

    def scale(self, factor: Tensor | float) -> None:
        factor = torch.as_tensor(factor).to(self.device, self.home.tensor.dtype, copy=True).reshape(())
        self.factor = factor if self.factor is None else self.factor * factor

    def read(self, device: torch.device) -> Tensor:
        """A copy."""
        values = self._unscaled(device)
        if self.factor is None:
            return values
        return values.mul_(self.factor.to(device))

    def _unscaled(self, device: torch.device) -> Tensor:
        self.mover.settle()
        values = torch.empty_like(self.home.tensor, device=device)
        for home, part in self._slices(values):
            home.load()
            part.copy_(home.tensor)
            home.drop()
        self.mover.drop([self.home])  # on a CPU this also returns the heap's pages that earlier copies have left
        return values

    def norm(self) -> Tensor:
        if self.known_norm is None:
            self.known_norm = torch.linalg.vector_norm(self._unscaled(self.device))
        if self.factor is None:
            return self.known_norm.to(self.device)
        return self.known_norm.to(self.device) * self.factor.abs()


class ParkedGradient(Tensor):
    """`form` is a meta tensor with this one's dtype, and with its place in the whole gradient."""

    total: Sum
    form: Tensor

    def __new__(cls, total: Sum, form: Tensor, device: torch.device) -> Self:
        place = {"strides": form.stride(), "storage_offset": form.storage_offset()}
        gradient = compat.storageless(cls, form.shape, **place, dtype=form.dtype, device=device)
        gradient.total, gradient.form = total, form
        return gradient

    def __init__(self, *args: object) -> None:
        """`__new__` has done it all."""

    @property
    def is_whole(self) -> bool:
        return self.shape == self.total.home.tensor.shape and self.is_contiguous()

    def _within(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _whole(self) -> Tensor:
        return self.total.read(self.device).to(self.dtype)

    def plain(self) -> Tensor:
        return self._within(self._whole())

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def tolist(self) -> Any:
        return self.plain().tolist()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        self.copy_(other)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.plain()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func is compat.check_and_unscale_operator:
            _check_and_unscale(*args)
            return None
        if isinstance(first, cls) and first.is_whole and (result := _by_a_fast_rule(func, args, kwargs)) is not None:
            return result
        if isinstance(first, cls) and func.is_view and func is not aten.view.dtype:
            forms = func(first.form, *args[1:], **kwargs)
            return compat.tree_map_only(Tensor, lambda form: cls(first.total, form, first.device), forms)
        return _on_copies(func, args, kwargs)


def give_gradient(weight: Tensor, gradient: Tensor | None) -> None:
    """A parked gradient appears on its weight's device, which for a streamed weight is at times the host."""
    if isinstance(gradient, ParkedGradient) and gradient.device != weight.device:
        gradient = ParkedGradient(gradient.total, gradient.form, weight.device)
    weight.grad = gradient


def _by_a_fast_rule(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    gradient, *others = args
    if func is aten.linalg_vector_norm.default and others in ([], [2]) and not kwargs:
        return gradient.total.norm().to(gradient.device, gradient.dtype, copy=True)
    if kwargs or len(others) != 1 or isinstance(others[0], ParkedGradient):
        return None
    (other,) = others
    is_number = not isinstance(other, Tensor) or not other.ndim
    if func is aten.mul_.Tensor and is_number:
        gradient.total.scale(other)
    elif func is aten.div_.Tensor and is_number:
        gradient.total.scale(1 / torch.as_tensor(other))
    elif func is aten.add_.Tensor and not is_number and other.shape == gradient.shape and not other.is_sparse:
        gradient.total.add(other)
    else:
        return None
    return gradient


def _check_and_unscale(gradients: Sequence[Tensor], found: Tensor, factor: Tensor) -> None:
    """The loss scaler's operator. A gradient is finite if its norm is."""
    plain = [each for each in gradients if not isinstance(each, ParkedGradient)]
    sums = [each.total for each in gradients if isinstance(each, ParkedGradient)]
    is_finite = torch.stack([each.norm() for each in sums]).isfinite().all().to(found.device)  # before `factor` is read
    found.masked_fill_(~is_finite, 1)
    for each in sums:
        each.scale(factor)
    if plain:
        compat.check_and_unscale(plain, found, factor)


def _on_copies(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    wholes: dict[Sum, Tensor] = {}

    def read(gradient: ParkedGradient) -> Tensor:
        if gradient.total not in wholes:
            wholes[gradient.total] = gradient._whole()
        return gradient._within(wholes[gradient.total])

    read_args, read_kwargs = compat.tree_map_only(ParkedGradient, read, (args, kwargs))
    result = func(*read_args, **read_kwargs)
    written = compat.tree_leaves(compat.written_arguments(func, args, kwargs))
    for total in {each.total for each in written if isinstance(each, ParkedGradient)}:
        total.mover.settle()
        total.replace(wholes[total])
    if isinstance(result, Tensor) and len(written) == 1:
        return written[0]
    return result
