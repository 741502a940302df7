"""Stand-ins for `causal_conv1d`, `mamba_ssm` and `fla`, whose kernels transformers picks for a hybrid on a GPU.

They are plain recurrences with the real functions' arguments. As the real ones do, they take the boundaries of packed
sequences, refuse tensors on the host, and read the weights that they are handed without calling any layer.
"""

import collections
import importlib.machinery
import sys
import types

import torch
import torch.nn.functional as F

calls = collections.Counter()


def _note(name, tensor):
    assert tensor.is_cuda, f"{name} takes no tensor on the host"
    calls[name] += 1


def _continues(seq_idx, at, like):
    """1 where a row's token `at` belongs to the same sequence as the token before it."""
    if seq_idx is None or not at:
        return 1
    return (seq_idx[:, at] == seq_idx[:, at - 1]).to(like.dtype).view(-1, *[1] * (like.ndim - 1))


def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None):
    _note("causal_conv1d_fn", x)
    length, total = x.shape[-1], 0 if bias is None else bias.float()[:, None]
    for back, tap in enumerate(weight.float().flip(1).unbind(1)):
        earlier = F.pad(x.float(), (back, 0))[..., :length]
        if seq_idx is not None:
            earlier = earlier * (F.pad(seq_idx, (back, 0))[:, :length] == seq_idx)[:, None]
        total = total + tap[:, None] * earlier
    return (F.silu(total) if activation else total).to(x.dtype)


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, dt_bias=None, initial_states=None, seq_idx=None, dt_softplus=False,
    dt_limit=(0.0, torch.inf), return_final_states=False,
):  # fmt: skip
    _note("mamba_chunk_scan_combined", x)
    assert chunk_size >= 16 and chunk_size.bit_count() == 1, "Triton needs a power of two, and 16 rows for a product"
    dt = dt.float() + (0 if dt_bias is None else dt_bias.float())
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    B, C = (each.float().repeat_interleave(x.shape[2] // each.shape[2], 2)[..., None, :] for each in (B, C))
    state = dt.new_zeros(len(x), *x.shape[2:], B.shape[-1]) if initial_states is None else initial_states.float()
    decays, updates, outputs = (dt * A).exp()[..., None, None], (dt[..., None] * x)[..., None] * B, []
    for at, (decay, update, read) in enumerate(zip(decays.unbind(1), updates.unbind(1), C.unbind(1), strict=True)):
        state = state * decay * _continues(seq_idx, at, state) + update
        outputs.append((state * read).sum(-1))
    output = (torch.stack(outputs, 1) + (0 if D is None else x * D[:, None])).to(x.dtype)
    return (output, state) if return_final_states else output


def mamba_split_conv1d_scan_combined(
    zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size, seq_idx=None, dt_limit=(0.0, torch.inf),
    return_final_states=False, activation="silu", rmsnorm_weight=None, rmsnorm_eps=1e-6, outproj_weight=None,
    outproj_bias=None, headdim=None, ngroups=1, norm_before_gate=True,
):  # fmt: skip
    _note("mamba_split_conv1d_scan_combined", zxbcdt)
    assert not (norm_before_gate or return_final_states)
    width = len(A) * headdim
    gate, mixed, dt = zxbcdt.split([width, len(conv1d_weight), len(A)], -1)
    mixed = causal_conv1d_fn(mixed.mT, conv1d_weight, conv1d_bias, seq_idx, activation).mT
    x = mixed[..., :width].unflatten(-1, (-1, headdim))
    B, C = mixed[..., width:].unflatten(-1, (2, ngroups, -1)).unbind(2)
    y = mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D, dt_bias, None, seq_idx, True, dt_limit)
    y = y.flatten(2).float() * F.silu(gate.float())
    if rmsnorm_weight is not None:
        groups = y.unflatten(-1, (ngroups, -1))
        y = (groups * (groups.square().mean(-1, True) + rmsnorm_eps).rsqrt()).flatten(2) * rmsnorm_weight
    return F.linear(y.to(zxbcdt.dtype), outproj_weight, outproj_bias)


def chunk_gated_delta_rule(
    q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None
):
    _note("chunk_gated_delta_rule", q)
    assert cu_seqlens is None or (len(q) == 1 and initial_state is None)
    dtype, starts = q.dtype, [] if cu_seqlens is None else cu_seqlens.tolist()
    q, k, v, g, beta = (each.float() for each in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (each * (each.square().sum(-1, True) + 1e-6).rsqrt() for each in (q, k))
    state = q.new_zeros(len(q), *k.shape[2:], v.shape[-1]) if initial_state is None else initial_state.float()
    outputs, tokens = [], zip(*(each.unbind(1) for each in (q, k, v, g.exp(), beta)), strict=True)
    for at, (query, key, value, decay, rate) in enumerate(tokens):
        state = state * decay[..., None, None] * (at not in starts)
        surprise = (value - (state * key[..., None]).sum(-2)) * rate[..., None]
        state = state + key[..., None] * surprise[..., None, :]
        outputs.append((state * query[..., None]).sum(-2) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1).to(dtype), state if output_final_state else None


HOMES = {
    "causal_conv1d": [causal_conv1d_fn],
    "mamba_ssm.ops.triton.ssd_combined": [mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined],
    "fla.ops.gated_delta_rule": [chunk_gated_delta_rule],
}


def _module(name):
    if name not in sys.modules:
        sys.modules[name] = module = types.ModuleType(name)
        module.__spec__, module.__path__ = importlib.machinery.ModuleSpec(name, None), []
        parent, _, last = name.rpartition(".")
        if parent:
            setattr(_module(parent), last, module)
    return sys.modules[name]


def register():
    for name, functions in HOMES.items():
        vars(_module(name)).update({function.__name__: function for function in functions})
