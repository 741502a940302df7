"""Anything done to lazy logits gives the gradients that real ones give. Known things do it without building them."""

import pytest
import torch
import torch.nn.functional as F

from lean_trainer.loss.heads import LazyHead
from lean_trainer.loss.lazy import LazyLogits
from lean_trainer.loss.source import LossOptions

from ..helpers import assert_same, gradients

V = 23
LABELS = torch.tensor([[3, -100, 7, 1, 0], [-100, 2, 2, 19, 5]])
CLASSES = torch.linspace(0.1, 2, V)


def ce(logits, labels=LABELS, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, copy):
        return x.clone() if copy else x

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient, None


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def after_an_argmax(z):
    with torch.no_grad():
        z.argmax(-1)
    return ce(z)


def after_a_look(z):
    with torch.no_grad():
        z.softmax(-1)
    return ce(z)


def with_a_hook(z):
    z = z.float()
    z.register_hook(lambda gradient: gradient * CLASSES)
    return ce(z)


def changed_in_place(z):
    doubled, view = z * 2, z[:, :, :]
    z[..., 0] += 1
    return ce(doubled) + ce(view)


LAZY = {
    "mean": ce,
    "module": lambda z: torch.nn.CrossEntropyLoss()(z.view(-1, V), LABELS.view(-1)),
    "shifted": lambda z: ce(z[..., :-1, :].contiguous().float(), LABELS[:, 1:], reduction="sum"),
    "softcap": lambda z: ce(torch.tanh(0.5 * z / 0.7) * 0.7),
    "vocabulary slice": lambda z: ce(z[..., :20].to(torch.float32)),
    "offset slice": lambda z: ce(z[:, :, 2:]),
    "class weights": lambda z: ce(z, weight=CLASSES),
    "class weights and smoothing": lambda z: ce(z, weight=CLASSES, label_smoothing=0.1),
    "per token": lambda z: ce(z, reduction="none", weight=CLASSES).square().sum(),
    "classes second": lambda z: F.cross_entropy(z.transpose(1, 2), LABELS, reduction="none").sum(1).square().sum(),
    "masked rows": lambda z: F.cross_entropy(z[LABELS >= 0], LABELS[LABELS >= 0]),
    "repeated rows": lambda z: ce(z[torch.tensor([1, 1, 0])], LABELS[[1, 1, 0]]),
    "last position": lambda z: F.cross_entropy(z[:, -1], LABELS[:, -1]),
    "two losses": lambda z: ce(z) + ce(z / 2, LABELS.flip(0)),
    "detached": lambda z: ce(z) * ce(z.detach()),
    "argmax as labels": lambda z: ce(z, (z * -1).argmax(dim=-1)),
    "after an argmax": after_an_argmax,
}
DENSE = {
    "unknown operation": lambda z: ce(z.sin()),
    "two tanh": lambda z: ce(z.tanh().tanh()),
    "tensor factor": lambda z: ce(z * CLASSES),
    "one column": lambda z: z[..., 3].sum(),
    "soft targets": lambda z: F.cross_entropy(z.flatten(0, 1), CLASSES.softmax(0).expand(10, V)),
    "fused and dense": lambda z: ce(z * 2) + z.logsumexp(-1).mean(),
    "own function": lambda z: Squares.apply(z[:, 1:] * 3) + ce(z),
    "reversal by clone": lambda z: ce(Reversal.apply(z * 2, True)),
    "reversal in place": lambda z: ce(Reversal.apply(z, False)),
    "hook": with_a_hook,
    "after a look": after_a_look,
    "changed in place": changed_in_place,
}


class Bent(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Mixing(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(1, keepdim=True))


def run(loss, kind=torch.nn.Linear, lazy=True):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), kind(8, V))
    reasons = []
    with (
        LazyHead(model[1], LossOptions(3, on_dense=reasons.append)).installed(replay=True)
        if lazy
        else torch.enable_grad()
    ):
        value = loss(model(torch.randn(2, 5, 6)))
        value.backward()
    return gradients(model) | {"loss": value.detach()}, reasons


@pytest.mark.parametrize("name", [*LAZY, *DENSE])
@pytest.mark.parametrize("kind", [torch.nn.Linear, Bent])
def test_gradients_match_and_only_unknown_uses_build_logits(name, kind):
    loss = (LAZY | DENSE)[name]
    if kind is Bent and name == "changed in place":  # tanh saves its output, so real logits refuse this too
        loss = lambda z: changed_in_place(z * 1)  # noqa: E731
    got, reasons = run(loss, kind)
    assert_same(got, run(loss, kind, lazy=False)[0])
    assert bool(reasons) == (name in DENSE or (kind is Bent and name in ("per token", "classes second")))


def test_a_head_that_mixes_positions_is_not_replayed():
    got, reasons = run(ce, Mixing)
    assert_same(got, run(ce, Mixing, lazy=False)[0])
    assert "each position" in reasons[0]


def test_what_wrappers_read_does_not_build_logits():
    head, seen = torch.nn.Linear(8, V), []

    def hook(gradient):
        seen.append(gradient.stride())

    hook.__module__ = "torch.distributed.fsdp"
    with LazyHead(head, LossOptions(on_dense=pytest.fail)).installed():
        logits = head(torch.randn(2, 5, 8))
    assert isinstance(logits, LazyLogits) and logits.shape == (2, 5, V)
    assert logits.requires_grad and logits.grad_fn is not None and logits._base is None
    logits.register_hook(hook)
    with torch.no_grad():
        assert logits.detach().clone().dtype == torch.float32
    (ce(logits) + ce(logits)).backward()
    assert seen == [(0, 0, 0)]


def test_a_wrong_count_from_the_host_is_loud():
    head = torch.nn.Linear(8, V)
    with LazyHead(head, LossOptions(at_most=2)).installed(), pytest.raises(RuntimeError, match="more targets"):
        ce(head(torch.randn(2, 5, 8)))
