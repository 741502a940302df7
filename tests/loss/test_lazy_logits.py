"""Anything done to lazy logits gives the gradients that real ones give. Known things do it without building them."""

import pytest
import torch
import torch.nn.functional as F

from lean_trainer.loss.head import LazyHead
from lean_trainer.loss.head_call import LossOptions
from lean_trainer.loss.lazy import LazyTensor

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
        z.sort(-1)
    return ce(z)


def with_a_hook(z):
    z = z.float()
    z.register_hook(lambda gradient: gradient * CLASSES)
    return ce(z)


def changed_in_place(z):
    doubled, view = z * 2, z[:, :, :]
    z[..., 0] += 1
    return ce(doubled) + ce(view)


def changed_through_a_view(z):
    shifted = z - z.logsumexp(-1, keepdim=True)
    shifted[:, 1:].mul_(2)
    return picked(shifted).sum()


def picked(rows):
    return rows.gather(-1, LABELS.clamp(min=0)[..., None])


def jensen_shannon(z):
    p, q = z.log_softmax(-1), (z.detach() / 3).log_softmax(-1)
    mixture = torch.logsumexp(torch.stack([p - 0.7, q - 0.7]), dim=0)
    each = sum(F.kl_div(mixture, one, reduction="none", log_target=True) for one in (p, q))
    return each[LABELS >= 0].sum()


ROWWISE = {
    "two tanh": lambda z: ce(z.tanh().tanh()),
    "tensor factor": lambda z: ce(z * CLASSES),
    "soft targets": lambda z: F.cross_entropy(z.flatten(0, 1), CLASSES.softmax(0).expand(10, V)),
    "z-loss": lambda z: ce(z * 2) + z.logsumexp(-1).square().mean(),
    "log_softmax and gather": lambda z: picked(F.log_softmax(z.float() / 0.7, dim=-1)).exp().sum(),
    "shifted afterwards": lambda z: z.log_softmax(2)[:, :-1].gather(2, LABELS[:, 1:, None].abs() % V).sum(),
    "gather less logsumexp": lambda z: (picked(z)[..., 0] - torch.stack([row.logsumexp(-1) for row in z])).sum(),
    "entropy": lambda z: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "nll": lambda z: F.nll_loss(z.log_softmax(-1).view(-1, V), LABELS.view(-1)),
    "kl": lambda z: F.kl_div(z.log_softmax(-1), (z.detach() * 2).softmax(-1), reduction="batchmean"),
    "masked kl": lambda z: (z.softmax(-1) * (z.log_softmax(-1) - CLASSES) * (LABELS >= 0)[..., None]).sum(),
    "jensen-shannon": jensen_shannon,
    "by hand": lambda z: picked(z - (z - z.max(-1, keepdim=True).values).exp().sum(-1, keepdim=True).log()).sum(),
    "in chunks": lambda z: sum(part.softmax(-1).square().sum() for part in z.flatten(0, 1).split(4)),
}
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
    "one column": lambda z: z[..., 3].sum(),
    "fused and dense": lambda z: ce(z * 2) + z.sort(-1).values[..., 1].mean(),
    "a column of log-probabilities": lambda z: z.log_softmax(-1)[..., 3].sum(),
    "own function on log-probabilities": lambda z: Squares.apply(z.log_softmax(-1)),
    "reversed log-probabilities": lambda z: picked(Reversal.apply(z.log_softmax(-1), True)).sum(),
    "a changed view": changed_through_a_view,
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
    options = LossOptions(3, replay=True)
    with LazyHead(model[1]).installed(options) if lazy else torch.enable_grad():
        value = loss(model(torch.randn(2, 5, 6)))
        value.backward()
    return gradients(model) | {"loss": value.detach()}, list(options.record.fallbacks.values())


@pytest.mark.parametrize("name", [*LAZY, *ROWWISE, *DENSE])
@pytest.mark.parametrize("kind", [torch.nn.Linear, Bent])
def test_gradients_match_and_only_unknown_uses_build_logits(name, kind):
    loss = (LAZY | ROWWISE | DENSE)[name]
    if kind is Bent and name == "changed in place":  # tanh saves its output, so real logits refuse this too
        loss = lambda z: changed_in_place(z * 1)  # noqa: E731
    got, reasons = run(loss, kind)
    assert_same(got, run(loss, kind, lazy=False)[0])
    assert bool(reasons) == (name in DENSE or (kind is Bent and name in ("per token", "classes second", *ROWWISE)))


def test_a_head_that_mixes_positions_is_not_replayed():
    got, reasons = run(ce, Mixing)
    assert_same(got, run(ce, Mixing, lazy=False)[0])
    assert "each position" in reasons[0]


def test_what_wrappers_read_does_not_build_logits():
    head, seen = torch.nn.Linear(8, V), []

    def hook(gradient):
        seen.append(gradient.stride())

    hook.__module__ = "torch.distributed.fsdp"
    with LazyHead(head).installed(options := LossOptions()):
        logits = head(torch.randn(2, 5, 8))
    assert isinstance(logits, LazyTensor) and logits.shape == (2, 5, V)
    assert logits.requires_grad and logits.grad_fn is not None and logits._base is None
    logits.register_hook(hook)
    with torch.no_grad():
        assert logits.detach().clone().dtype == torch.float32
    (ce(logits) + ce(logits)).backward()
    assert seen == [(0, 0, 0)] and not options.record.fallbacks


def test_a_wrong_count_from_the_host_is_loud():
    head = torch.nn.Linear(8, V)
    with LazyHead(head).installed(LossOptions(num_targets=2)), pytest.raises(RuntimeError, match="more targets"):
        ce(head(torch.randn(2, 5, 8)))


def test_only_trl_is_told_that_lazy_logits_have_no_strides():
    from trl.trainer.utils import selective_log_softmax

    head = torch.nn.Linear(8, V)
    with LazyHead(head).installed(LossOptions()):
        logits = head(torch.ones(2, 5, 8))
    selective_log_softmax(logits, LABELS.clamp(min=0))
    assert not logits.is_built()
    assert logits.stride(-1) == 1 and logits.data_ptr()


def slope_first(z):
    z = z * 2
    (slope,) = torch.autograd.grad(z.sin().sum(), z, retain_graph=True)
    return ce(z) * slope.norm()


def slope_of(loss, create_graph=False):
    def weighted(z):
        value = loss(z)
        (slope,) = torch.autograd.grad(value, z, retain_graph=True, create_graph=create_graph)
        return value + value * (slope * CLASSES).square().sum()

    return weighted


def hook_afterwards(z):
    value = ce(z[:, 1:], LABELS[:, 1:])
    z.register_hook(lambda gradient: gradient * CLASSES)
    return value


def retained(z):
    value = ce(z)
    z.retain_grad()
    value.backward(retain_graph=True)
    return value * z.grad.norm()


GRADIENTS_OF_THE_LOGITS = {
    "of an unknown operation": slope_first,
    "of the cross-entropy": slope_of(ce),
    "of a row-wise loss": slope_of(ROWWISE["entropy"]),
    "of the cross-entropy, with a graph": slope_of(ce, create_graph=True),
    "of a row-wise loss, with a graph": slope_of(ROWWISE["z-loss"], create_graph=True),
    "hooked after the loss": hook_afterwards,
    "retained after the loss": retained,
}


@pytest.mark.parametrize("name", GRADIENTS_OF_THE_LOGITS)
def test_a_loss_that_asks_for_the_gradient_of_the_logits_gets_it(name):
    loss = GRADIENTS_OF_THE_LOGITS[name]
    assert_same(run(loss)[0], run(loss, lazy=False)[0])


class HalfUnused(torch.nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight)


def test_a_weight_that_the_head_does_not_use_gets_no_gradient():
    got, reasons = run(ce, HalfUnused)
    assert "1.weight" in got and "1.bias" not in got and not reasons
