import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from lean_trainer import fused_linear_cross_entropy as fused
from lean_trainer.loss.chunked import LossInputs, Projection, chunked_loss, default_chunk_tokens

from ..helpers import Allocations, assert_same

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs(shape=(3, 11), width=16, vocab=50, dtype=torch.float32, device="cpu", masked=0.3):
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(*shape, width), torch.randn(vocab, width) * 0.3, torch.randn(vocab)
    labels = torch.randint(vocab, shape).masked_fill(torch.rand(shape) < masked, -100)
    return *(tensor.to(device, dtype) for tensor in (hidden, weight, bias)), labels.to(device)


def plain(hidden, weight, labels, bias=None, shift=False, mask=None, num_items=None, **options):
    logits = F.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * options.pop("logit_scale", 1.0)
    if cap := options.pop("softcap", None):
        logits = cap * torch.tanh(logits / cap)
    options.pop("chunk_tokens", None)
    labels = labels if mask is None else labels.masked_fill(mask == 0, options.get("ignore_index", -100))
    if shift:
        logits, labels = logits[:, :-1], labels[:, 1:]
    if num_items is not None:
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options | {"reduction": "sum"}) / num_items
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
    return loss.view(labels.shape) if loss.ndim else loss


def results(function, hidden, weight, bias, labels, then=torch.sum, frozen=False, **options):
    leaves = {"hidden": hidden, "weight": weight} | ({} if bias is None else {"bias": bias})
    leaves = {name: tensor.detach().clone() for name, tensor in leaves.items()}
    trained = {name: leaf.requires_grad_() for name, leaf in leaves.items() if name == "hidden" or not frozen}
    loss = function(labels=labels, **leaves, **options)
    value = loss.detach().clone()
    then(loss).backward()
    return {"loss": value}, {name: leaf.grad for name, leaf in trained.items()}


def assert_like_plain(*tensors, **options):
    for ours, theirs in zip(results(fused, *tensors, **options), results(plain, *tensors, **options), strict=True):
        assert_same(ours, theirs)


def error(got, truth):
    return ((got.double() - truth).norm() / truth.norm()).item()


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=60)
@given(
    options=st.fixed_dictionaries(
        {
            "shift": st.booleans(),
            "frozen": st.booleans(),
            "logit_scale": st.sampled_from([1.0, 0.25, 3.0]),
            "softcap": st.sampled_from([None, 1.5]),
            "label_smoothing": st.sampled_from([0.0, 0.2]),
            "reduction": st.sampled_from(["mean", "sum", "none"]),
            "chunk_tokens": st.sampled_from([None, 1, 7]),
        }
    ),
    has_bias=st.booleans(),
    has_mask=st.booleans(),
    ignore_index=st.sampled_from([-100, 3]),
)
def test_every_option_matches_the_plain_loss(device, options, has_bias, has_mask, ignore_index):
    hidden, weight, bias, labels = inputs(device=device)
    labels[labels == -100] = ignore_index
    mask = (torch.rand(labels.shape) < 0.7).to(device) if has_mask else None
    before = labels.clone()
    assert_like_plain(
        hidden, weight, bias if has_bias else None, labels, mask=mask, ignore_index=ignore_index, **options
    )
    assert torch.equal(labels, before)


def twice(loss):
    loss.backward(retain_graph=True)
    return 2 * loss


@pytest.mark.parametrize("then", [lambda x: 3 * x, lambda x: x.mul_(3), lambda x: x + x.square(), twice])
@pytest.mark.parametrize("num_items", [None, 40, torch.tensor(40.0)])
def test_whatever_follows_the_loss_scales_its_gradient(then, num_items):
    assert_like_plain(*inputs(), then=then, num_items=num_items)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("finish", [torch.clone, twice])
def test_per_token_weights_may_start_with_zero(frozen, finish):
    weights = torch.arange(33).view(3, 11)
    options = {"reduction": "none", "chunk_tokens": 7, "frozen": frozen}
    assert_like_plain(*inputs(), then=lambda x: finish((x * weights).sum()), **options)


def test_a_hidden_state_that_is_scored_several_times_sums_its_weighted_gradients():
    hidden, weight, _, targets = inputs((6,), masked=0)
    rows, weights = torch.tensor([4, 0, 4, 2, 4, 0]), torch.randn(6)
    shared = LossInputs(Projection(50, torch.float32), rows, targets, chunk_tokens=4, is_shared=True)
    ours = chunked_loss(shared, hidden.requires_grad_(), (weight, None), per_token=True)[0]
    stock = plain(hidden[rows], weight, targets, reduction="none")
    torch.testing.assert_close(*(torch.autograd.grad(losses, hidden, weights) for losses in (ours, stock)))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_labels_give_zero_not_nan(reduction, frozen):
    loss, gradients = results(fused, *inputs(masked=1.0), reduction=reduction, frozen=frozen)
    assert not loss["loss"].any() and not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("divisor", [100_000, 200])
@pytest.mark.parametrize("frozen", [False, True])
def test_fp16_under_a_loss_scale_is_as_close_to_fp64_as_plain(device, reduction, divisor, frozen):
    hidden, weight, _, labels = inputs((200,), 32, 4000, torch.float16, device)
    options = {"num_items": divisor} if reduction == "mean" else {"reduction": "none"}
    options["frozen"] = frozen
    options["then"] = lambda loss: loss.sum() * 65536 / (1 if reduction == "mean" else divisor)
    truth = results(plain, hidden.double(), weight.double(), None, labels, **options)[1]
    ours, stock = (results(function, hidden, weight, None, labels, **options)[1] for function in (fused, plain))
    for name in truth:  # each rounds a few times at fp16's 2**-11
        assert error(ours[name], truth[name]) <= error(stock[name], truth[name]) + 2**-12


@pytest.mark.parametrize(("scale", "skips"), [(2.0**10, False), (2.0**40, True)])
def test_a_real_overflow_makes_the_scaler_skip(scale, skips):
    hidden, weight, _, labels = inputs()
    body = torch.nn.Linear(16, 16)
    before = body.weight.detach().clone()
    optimizer, scaler = torch.optim.SGD(body.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=scale)
    with torch.autocast("cpu", torch.float16):
        loss = fused(body(hidden), weight, labels)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert torch.equal(body.weight, before) == skips


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_error_does_not_grow_with_the_chunks(device):
    hidden, weight, bias, labels = inputs((1024,), 32, 64, torch.bfloat16, device, masked=0)
    truth = results(plain, hidden.double(), weight.double(), bias.double(), labels)[1]
    stock = results(plain, hidden, weight, bias, labels)[1]
    for chunk in (1024, 4):
        ours = results(fused, hidden, weight, bias, labels, chunk_tokens=chunk)[1]
        for name in truth:  # one more rounding at most, where a bf16 sum of 256 chunks would be ten times off
            assert error(ours[name], truth[name]) <= error(stock[name], truth[name]) + 2**-9


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_computes_in_half_and_gives_master_gradients(device):
    tensors = inputs(device=device)

    def under_autocast(function):
        return results(torch.autocast(device, torch.bfloat16)(function), *tensors)

    (loss, ours), (expected, stock) = under_autocast(fused), under_autocast(plain)
    assert_same(loss, expected, 1e-5)
    assert_same(ours, stock, 2**-7)
    assert {gradient.dtype for gradient in ours.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("trains", "grad", "reduction", "matmuls"),
    [
        (False, True, "mean", 2),
        (True, True, "mean", 3),
        (True, False, "mean", 1),
        (False, True, "none", 2),
        (True, True, "none", 4),
    ],
)
def test_matmuls_run_once_and_on_supervised_rows_only(trains, grad, reduction, matmuls):
    hidden, weight, _, labels = inputs((400,), masked=0.5)
    in_place = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as flops, torch.set_grad_enabled(grad):
        loss = fused(
            hidden.requires_grad_(), weight.requires_grad_(trains), labels, chunk_tokens=64, reduction=reduction
        )
        if grad:
            loss.sum().backward()
    assert flops.get_total_flops() == matmuls * 2 * weight.numel() * (labels != -100).sum()


def peak(tokens, grad=True):
    hidden, weight, _, labels = inputs((tokens,), 256, 2000, masked=0)
    with Allocations() as made, torch.set_grad_enabled(grad):
        loss = fused(hidden.requires_grad_(), weight.requires_grad_(not grad), labels, chunk_tokens=32)
        if grad:
            loss.backward()
    return made.peak


def test_memory_grows_only_by_the_hidden_gradient():
    assert peak(256) < 256 * 2000 * 4 / 2
    assert peak(2560) - peak(256) <= (2560 - 256) * (256 * 4 + 64)  # and a few numbers a token


def test_no_grad_makes_no_gradient_buffers():
    assert peak(2560, grad=False) < 2560 * 256 * 4 / 3


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_chunks_stay_bounded_for_a_million_tokens(device):
    size = default_chunk_tokens(262_144, torch.bfloat16, torch.device(device))
    rows = torch.empty(1_000_000, dtype=torch.long, device="meta")
    chunks = LossInputs(Projection(262_144, torch.bfloat16), rows, rows, chunk_tokens=size).chunks()
    assert size >= 128 and size * 262_144 * 2 <= 512 << 20
    assert sum(len(rows[chunk]) for chunk in chunks) == len(rows)
    assert max(len(rows[chunk]) for chunk in chunks) <= size


@pytest.mark.parametrize("label", [-1, 50])
def test_a_bad_label_is_named_with_its_row(label):
    hidden, weight, _, labels = inputs()
    labels[2, 4] = label
    with pytest.raises(ValueError, match=f"Label {label} at row 2, position 4 .* vocabulary of 50"):
        fused(hidden, weight, labels, shift=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(50, 15)}, "hidden size"),
        ({"labels": torch.zeros(3, 10, dtype=torch.long)}, "shift=True"),
        ({"labels": torch.zeros(3, 11)}, "integer"),
        ({"weight": torch.zeros(50, 16, dtype=torch.uint8)}, "dequantise"),
        ({"bias": torch.zeros(3)}, "bias"),
        ({"mask": torch.zeros(3)}, "mask"),
        ({"reduction": "avg"}, "reduction"),
        ({"reduction": "sum", "num_items": 3}, "num_items"),
        ({"num_items": -1}, "num_items"),
        ({"softcap": 0}, "softcap"),
        ({"logit_scale": float("nan")}, "logit_scale"),
        ({"label_smoothing": 1.5}, "label_smoothing"),
        ({"chunk_tokens": 0}, "chunk_tokens"),
    ],
)
def test_bad_arguments_are_explained(change, message):
    hidden, weight, _, labels = inputs()
    with pytest.raises(ValueError, match=message):
        fused(**{"hidden": hidden, "weight": weight, "labels": labels} | change)
