"""A simulated CUDA device on a CPU build of torch: plain tensors with real values, computed by the CPU's kernels.

Import it before torch, in a process of its own, with `SIM_SM` set to 75, 80 or 90. The first import compiles
`simcuda.cpp` with g++. It shows tensors on the wrong device, CUDA autocast and autograd's device thread, and it counts
launches (`kernels`), waits for the device (`syncs`) and attention backends (`attention`). It does not show time, the
real kernels' rounding, memory or the ordering of streams. An operator refuses what the real kernel refuses, and
`from_pretrained` gets stand-ins for the hub's kernels.
"""

import collections
import contextlib
import ctypes
import importlib.metadata
import importlib.util
import itertools
import os
import pathlib
import subprocess
import sys
import tempfile
import threading
import types
import zlib


def _built():
    source = pathlib.Path(__file__).with_suffix(".cpp")
    root = pathlib.Path(importlib.util.find_spec("torch").origin).parent
    key = zlib.crc32(source.read_bytes() + f"{root} {importlib.metadata.version('torch')}".encode())
    target = pathlib.Path(tempfile.gettempdir(), f"simcuda-{key:x}.so")
    if not target.exists():
        part = target.with_suffix(f".{os.getpid()}")
        flags = ["-O0", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{root}/include", f"-L{root}/lib"]
        subprocess.run(
            ["g++", *flags, source, f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu", "-o", part], check=True
        )
        part.rename(target)
    return str(target)


library = ctypes.CDLL(_built(), ctypes.RTLD_GLOBAL)

# These look at CUDA when they are imported, so they come before it seems available.
import torch  # noqa: E402
import torch._dynamo  # noqa: E402
import torch.utils._python_dispatch  # noqa: E402

with contextlib.suppress(ImportError):
    import bitsandbytes  # noqa: F401
# bitsandbytes has no CUDA library here, and would compile the torch versions of its kernels for every shape.
torch._dynamo.config.disable = True

SM = int(os.environ.get("SIM_SM", 80))
MEMORY = int(float(os.environ.get("SIM_GIB", 15)) * 2**30)
kernels, syncs, attention = collections.Counter(), collections.Counter(), collections.Counter()
workspaces = []  # the bytes that each backward of the memory-efficient kernel would allocate
_local = threading.local()


@contextlib.contextmanager
def one_kernel(name):
    """Count what runs inside as one launch."""
    kernels[name] += 1
    before, _local.quiet = getattr(_local, "quiet", False), True
    try:
        with torch.utils._python_dispatch._disable_current_modes(), torch.autocast("cuda", enabled=False):
            yield
    finally:
        _local.quiet = before


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _note(kind, operator):
    if getattr(_local, "quiet", False):
        return
    if kind != b"sync":
        kernels[operator.decode()] += 1
        return
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename):
        frame = frame.f_back
    syncs[f"{operator.decode()} {frame.f_globals['__name__']}:{frame.f_lineno}"] += 1


def listen(on):
    """Start counting from zero, or stop."""
    for counter in (kernels, syncs, attention, workspaces) if on else ():
        counter.clear()
    ctypes.c_void_p.in_dll(library, "sim_note").value = ctypes.cast(_note, ctypes.c_void_p).value if on else None


def _pretend():
    card = {"name": f"sim sm_{SM}", "major": SM // 10, "minor": SM % 10, "total_memory": MEMORY}
    card |= {"memory_clock_rate": 1_215_000, "memory_bus_width": 5120}
    properties = types.SimpleNamespace(**card, multi_processor_count=40, is_integrated=False)
    answers = {
        **dict.fromkeys(["is_available", "is_initialized"], True),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache", "_sleep"]),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "reset_peak_memory_stats"]),
        "device_count": 1,
        "get_device_properties": properties,
        "get_device_capability": divmod(SM, 10),
        "get_device_name": properties.name,
        "is_current_stream_capturing": False,
        "mem_get_info": (MEMORY, MEMORY),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.is_bf16_supported = lambda including_emulation=True: SM >= 80 or including_emulation
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.set_rng_state = torch.cuda.random.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    torch.cuda._initialized = True
    torch.accelerator.max_memory_allocated = torch.cuda.max_memory_allocated
    torch.accelerator.empty_cache = torch.cuda.empty_cache
    clone = torch.UntypedStorage.clone  # its constructor knows cuda only in a CUDA build

    def clone_storage(storage):
        if storage.device.type != "cuda":
            return clone(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.clone = clone_storage


def _addmm(total, a, b, dtype, *, beta=1, alpha=1, out):
    assert a.dtype == b.dtype and total.dtype in (dtype, a.dtype) and out.dtype == dtype
    if a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        raise RuntimeError("gemm input type at::Half and output type float is not supported with allowFP16Accumulation")
    if a.dtype == torch.bfloat16 and SM < 80:
        raise RuntimeError("gemm input type at::BFloat16 and output type float needs compute capability 8.0 or higher")
    with one_kernel("addmm"):
        return torch.addmm(total, a.to(dtype), b.to(dtype), beta=beta, alpha=alpha, out=out)


def _bmm(a, b, dtype):
    assert a.dtype == b.dtype
    if a.dtype == torch.bfloat16 and SM < 80:
        raise RuntimeError("bgemm input type at::BFloat16 and output type float needs compute capability 8.0 or higher")
    with one_kernel("bmm"):
        return torch.bmm(a.to(dtype), b.to(dtype))


def _grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """One launch in bf16 on sm_90. Anywhere else torch reads the offsets and loops over the groups."""
    assert a.dtype == b.dtype and offs.dtype == torch.int32 and offs.is_cuda and bias is None
    for each in (a, b):
        if 1 not in each.stride()[-2:] or max(each.stride()[-2:]) * each.itemsize % 16:
            raise RuntimeError("strides should be multiple of 16 bytes")
    is_native = SM == 90 and a.dtype == torch.bfloat16
    with one_kernel("_grouped_mm") if is_native else contextlib.nullcontext():
        spans = [slice(*pair) for pair in itertools.pairwise([0, *offs.tolist()])]
        if b.ndim == 2:
            return torch.stack([a[:, span] @ b[span] for span in spans])
        return torch.cat([a[span] @ matrix for span, matrix in zip(spans, b, strict=True)])


def _histc(values, bins=100, min=0, max=0):
    """CUDA's kernel takes integers, and the CPU's does not."""
    with one_kernel("histc"):
        return torch.histc(values.cpu().float(), bins, min, max).to(values)


def _softmax(x, dim, half_to_float):
    """Only CUDA's kernel reads fp16 and writes fp32."""
    with one_kernel("_softmax"):
        return torch.softmax(x.cpu(), dim, torch.float32 if half_to_float else x.dtype).cuda()


def _softmax_backward(gradient, output, dim, dtype):
    with one_kernel("_softmax_backward_data"):
        on_host = torch.ops.aten._softmax_backward_data(gradient.cpu(), output.cpu(), dim, output.dtype)
        return on_host.to("cuda", dtype)


def _on_the_host(operator):
    """torch chooses a convolution's backend by the device, and this build has none for CUDA."""

    def run(*args):
        with one_kernel(operator.__name__):
            result = operator(*(each.cpu() if torch.is_tensor(each) else each for each in args))
            return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, result)

    return run


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        assert weight is None or weight.dtype == x.dtype, "the fused kernel takes one dtype"
        ctx.eps = eps
        ctx.save_for_backward(x, weight)
        with one_kernel("rms_norm"):
            unit = x.float() * (x.float().square().mean(-1, True) + eps).rsqrt()
            return (unit if weight is None else unit * weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        with one_kernel("rms_norm_backward"):
            factor = (x.float().square().mean(-1, True) + ctx.eps).rsqrt()
            unit, scaled = x.float() * factor, gradient.float() * (1 if weight is None else weight.float())
            d_weight = (gradient.float() * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
            return ((scaled - unit * (scaled * unit).mean(-1, True)) * factor).to(x.dtype), d_weight, None


def _sdpa(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """As torch chooses up to 2.13: flash needs sm_80, half precision and no mask, and only it takes grouped keys."""
    half, grouped = q.itemsize == 2, q.shape[1] != k.shape[1]
    if SM == 90 and half:
        kind = "cudnn"
    elif SM >= 80 and half and attn_mask is None:
        kind = "flash"
    else:
        kind = "efficient" if not grouped and q.itemsize <= 4 and (SM >= 80 or q.dtype != torch.bfloat16) else "math"
    attention[kind] += 1
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise RuntimeError("Expected attn_mask dtype to be bool or float or to match query dtype")
    if attn_mask is not None and kind == "efficient" and attn_mask.dtype not in (torch.bool, q.dtype):
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=q.dtype, device=q.device))
    if kind == "math" or dropout_p or k.shape != v.shape:
        math = torch.ops.aten._scaled_dot_product_attention_math
        return math(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(q, k, v, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


_pretend()
aten = torch.library.Library("aten", "IMPL")
aten.impl("addmm.dtype_out", _addmm, "CUDA")
aten.impl("_softmax", _softmax, "CUDA")
aten.impl("_softmax_backward_data", _softmax_backward, "CUDA")
aten.impl("bmm.dtype", _bmm, "CUDA")
aten.impl("_grouped_mm", _grouped_mm, "CUDA")
aten.impl("histc", _histc, "CUDA")
aten.impl("convolution", _on_the_host(torch.ops.aten.convolution), "CUDA")
aten.impl("convolution_backward", _on_the_host(torch.ops.aten.convolution_backward), "CUDA")
aten.impl("rms_norm", lambda x, shape, weight=None, eps=None: _RmsNorm.apply(x, weight, eps), "AutogradCUDA")
aten.impl("scaled_dot_product_attention", _sdpa, "AutogradCUDA")

sys.path.append(str(pathlib.Path(__file__).with_name("site")))  # a stand-in for flash-attn

from . import hub, scans, varlen  # noqa: E402

varlen.register(aten, SM, one_kernel, attention, workspaces)
hub.register()
scans.register()
