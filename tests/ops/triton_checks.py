"""The Triton row step against the torch one. Run as a script, because the interpreter is chosen before import."""

import itertools
import sys

import torch

from lean_trainer.ops import kernel_choice as kernels
from lean_trainer.ops.cross_entropy import RowSpec, torch_row_step
from lean_trainer.ops.triton_cross_entropy import row_kernel, triton_row_step

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SPECS = [
    RowSpec(),
    RowSpec(0.5, smoothing=0.1),
    RowSpec(0.4, 2.5, statistics=True),
    RowSpec(1 / 30, 30, 0.1, statistics=True),
]


def agree(device):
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


def compile_ahead():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    flags = ["CAPPED", "SMOOTHED", "STATISTICS", "GRADIENT"]
    for capability, (dtype, on) in itertools.product((75, 80, 90), [("fp16", True), ("bf16", True), ("fp32", False)]):
        if (capability, dtype) == (75, "bf16"):  # that card has no bf16
            dtype = "fp32"
        types = [f"*{dtype}", "*i64", "*fp32", "*fp32", "*i64", "i32", "i32", *["fp32"] * 4, *["constexpr"] * 5]
        source = ASTSource(
            row_kernel, dict(zip(row_kernel.arg_names, types, strict=True)), dict.fromkeys(flags, on) | {"BLOCK": 4096}
        )
        kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": 8})
        assert kernel.asm["cubin"]
        assert any("arith.muli" in line and "i64" in line for line in kernel.asm["ttir"].splitlines()), "32-bit offsets"


if __name__ == "__main__":
    agree("cpu") if sys.argv[1] == "agree" else compile_ahead()
    print("done")
