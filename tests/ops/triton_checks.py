"""The Triton kernels against torch. Run as a script, because the interpreter is chosen before import."""

import itertools
import sys

import torch

from lean_trainer.ops import kernel_choice as kernels
from lean_trainer.ops import triton_kernels as triton_gate
from lean_trainer.ops.torch_kernels import ACTIVATIONS, Rotation, RowSpec, rope, torch_rotate, torch_row_step
from lean_trainer.ops.triton_kernels import rope_kernel, row_kernel, triton_rotate, triton_row_step

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SPECS = [
    RowSpec(),
    RowSpec(0.5, smoothing=0.1),
    RowSpec(0.4, 2.5, statistics=True),
    RowSpec(1 / 30, 30, 0.1, statistics=True),
]


def loss_agrees(device):
    torch.manual_seed(0)
    for dtype, spec, vocab, gain in itertools.product(DTYPES.values(), SPECS, (1, 77, 4096, 8200), (None, 256.0)):
        ours = (torch.randn(3, vocab + 5, device=device) * 4).to(dtype)
        ours[:, 2 + vocab * 2 // 3] = 20
        theirs, targets = ours.clone(), torch.tensor([0, vocab // 2, vocab - 1], device=device)
        got = triton_row_step(ours[:, 2:-3], targets, spec, gain)
        expected = torch_row_step(theirs[:, 2:-3], targets, spec, gain)
        torch.testing.assert_close(got, expected, rtol=2e-5, atol=2e-5)
        torch.testing.assert_close(ours, theirs, rtol=max(1e-4, 2 * torch.finfo(dtype).eps), atol=2e-4)

    banned = torch.randn(2, 5000, device=device)
    banned[:, :4500] = -torch.inf
    arguments = torch.tensor([4600, 4999], device=device), RowSpec(statistics=True), 1.0
    torch.testing.assert_close(triton_row_step(banned.clone(), *arguments), torch_row_step(banned, *arguments))
    for dtype, spec in itertools.product(DTYPES.values(), [RowSpec(0.5), RowSpec(0.5, 3.0, 0.1, statistics=True)]):
        assert kernels.checked_row_step(torch.device(device), dtype, spec, True) is triton_row_step


def assert_rounded_once(got, exact):
    bound = max(2e-6, torch.finfo(got[0].dtype).eps)  # the interpreter truncates to bf16
    for ours, truth in zip(got, exact, strict=True):
        torch.testing.assert_close(ours.double(), truth, rtol=bound, atol=2e-5)


def gate_agrees(device):
    torch.manual_seed(0)
    for dtype, activation, width, joined in itertools.product(DTYPES.values(), ACTIVATIONS, (5, 2100), (False, True)):
        wide = (torch.randn(2, 2 * width, device=device) * 3).to(dtype)
        wide[0, :4] = torch.tensor([-1e4, -90, 0, 1e3])
        gate, up = (x if joined else x.contiguous() for x in wide.chunk(2, -1))
        upstream = torch.randn(2, width, device=device).to(dtype)
        exact = wide.double().requires_grad_()
        output = activation.forward(exact[:, :width]) * exact[:, width:]
        ours = triton_gate.TritonGate(activation, gate, up)
        got = ours.output(), torch.cat(ours.gradients(upstream.clone(), joined), -1)
        assert_rounded_once(got, [output, *torch.autograd.grad(output, exact, upstream.double())])
        assert kernels.checked_gate(torch.device(device), dtype, activation) is triton_gate.TritonGate


def rope_agrees(device):
    torch.manual_seed(0)
    rotations = Rotation(10, 10), Rotation(3, 3), Rotation(10, 0)
    for dtype, rotation, batch in itertools.product(DTYPES.values(), rotations, (1, 2)):
        both = torch.randn(2, 3, 11, 20, device=device).to(dtype).transpose(1, 2)
        angles = torch.randn(2, batch, 3, rotation.half + rotation.second, device=device).to(dtype)
        upstream = torch.randn(2, 11, 3, 20, device=device).to(dtype)
        results = []
        for rotate, wide in (triton_rotate, dtype), (torch_rotate, torch.float64):
            x = both.to(wide).detach().requires_grad_()
            output = torch.cat(rope(*x.split([9, 2], 1), *angles.to(wide), rotation, wide, rotate), 1)
            results.append([output, *torch.autograd.grad(output, x, upstream.to(wide))])
        assert_rounded_once(*results)
        assert kernels.checked_rotate(torch.device(device), dtype) is triton_rotate


def agree(device):
    for check in (loss_agrees, gate_agrees, rope_agrees):
        check(device)


def compile_for(capability, kernel, types, **constants):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    built = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32))
    assert built.asm["cubin"]
    assert any("arith.muli" in line and "i64" in line for line in built.asm["ttir"].splitlines()), "32-bit offsets"


def compile_ahead():
    for capability in (75, 80, 90, 120):
        for index, dtype in enumerate(["*fp16", "*bf16", "*fp32"]):
            flags = dict.fromkeys(["CAPPED", "SMOOTHED", "STATISTICS", "GRADIENT"], index < 2)
            types = [dtype, "*i64", "*fp32", "*fp32", "*i64", "i32", "i32", *["fp32"] * 4]
            compile_for(capability, row_kernel, types, **flags, BLOCK=1024)
            gate = {"KIND": ACTIVATIONS[index].name, "BLOCK": 512}
            compile_for(capability, triton_gate.forward_kernel, [dtype] * 3 + ["i32"] * 2, **gate)
            compile_for(capability, triton_gate.backward_kernel, [dtype] * 5 + ["i32"] * 3, **gate)
            heads = {"QUERY_HEADS": 32, "KEY_HEADS": 8, "WIDTH": 128, "HEADS": 8, "BLOCK": 32}
            rotation = {"HALF": 32, "SECOND": 32, "REVERSED": index == 1}
            compile_for(capability, rope_kernel, [dtype] * 6 + ["i32"] * 8, **heads, **rotation)


if __name__ == "__main__":
    agree("cpu") if sys.argv[1] == "agree" else compile_ahead()
    print("done")
