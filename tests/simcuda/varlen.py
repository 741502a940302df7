"""The flash and memory-efficient variable-length operators for the simulated device, with the real ones' checks."""

import itertools

import torch


def _check(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_common(q, k, v, cu_q, cu_k, max_q, max_k):
    _check(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
    _check(all(x.is_cuda for x in (q, k, v, cu_q, cu_k)), "all tensors must be on CUDA")
    _check(all(x.stride(-1) == 1 for x in (q, k, v)), "Input tensor must have contiguous last dimension")
    _check(cu_q.dtype == cu_k.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _check(cu_q.ndim == 1 and cu_q.shape == cu_k.shape and cu_q.is_contiguous(), "cu_seqlens must be alike and 1-D")
    _check(cu_q[-1] == q.shape[-3] and cu_k[-1] == k.shape[-3], "cu_seqlens must cover the tokens")
    _check(cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k, "a sequence is longer than max_seqlen")


def _sequences(q, k, cu_q, cu_k, scale, causal, left, p, seed):
    """For each sequence: its slices, its masked scores as (heads, queries, keys), and its dropout factors."""
    generator, groups = torch.Generator().manual_seed(seed), q.shape[1] // k.shape[1]
    for (a, b), (c, d) in zip(itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist()), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d].repeat_interleave(groups, 1)) * scale
        behind = torch.arange(b - a)[:, None] + (d - c - (b - a) if causal != "top left" else 0) - torch.arange(d - c)
        hidden = ((behind < 0) & bool(causal)) | (behind > (d if left is None or left < 0 else left))
        kept = (torch.rand(scores.shape, generator=generator) >= p) / (1 - p)
        yield slice(a, b), slice(c, d), scores.masked_fill(hidden, -torch.inf), kept


def _forward(q, k, v, cu_q, cu_k, scale, *rule):
    like, (q, k, v) = q, (x.cpu().float() for x in (q, k, v))
    out, sums = torch.zeros(*q.shape[:2], v.shape[2]), []
    for rows, keys, scores, kept in _sequences(q, k, cu_q, cu_k, scale or q.shape[2] ** -0.5, *rule):
        values = v[keys].repeat_interleave(q.shape[1] // k.shape[1], 1)
        out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1) * kept, values)
        sums.append(scores.logsumexp(-1))
    return out.to(like), sums


def _backward(gradient, q, k, v, out, sums, cu_q, cu_k, scale, *rule):
    """From the output and the log-sum-exp that it is given, as the real kernels work."""
    like, (gradient, q, k, v, out) = q, (x.cpu().float() for x in (gradient, q, k, v, out))
    d_q, d_k, d_v, groups = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v), q.shape[1] // k.shape[1]
    scale = scale or q.shape[2] ** -0.5
    for (rows, keys, scores, kept), log_sum in zip(_sequences(q, k, cu_q, cu_k, scale, *rule), sums, strict=True):
        weights = (scores - log_sum.cpu()[:, : scores.shape[1], None]).exp()
        d_weights = torch.einsum("qhd,khd->hqk", gradient[rows], v[keys].repeat_interleave(groups, 1)) * kept
        d_scores = weights * (d_weights - (gradient[rows] * out[rows]).sum(-1).T[..., None]) * scale
        d_q[rows] = torch.einsum("hqk,khd->qhd", d_scores, k[keys].repeat_interleave(groups, 1))
        d_k[keys] = torch.einsum("hqk,qhd->khd", d_scores, q[rows]).unflatten(1, (-1, groups)).sum(2)
        d_v[keys] = torch.einsum("hqk,qhd->khd", weights * kept, gradient[rows]).unflatten(1, (-1, groups)).sum(2)
    return d_q.to(like), d_k.to(like), d_v.to(like)


def register(aten, sm, one_kernel, counts, workspaces):
    def check_flash(q, k, v, *offsets):
        _check(sm >= 80, "FlashAttention only supports Ampere GPUs or newer.")
        _check(q.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
        _check(q.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2], "expected (total, heads, head_size)")
        _check(q.shape[2] <= 256 and q.shape[2] % 8 == 0, "head_size must be a multiple of 8, and at most 256")
        _check(q.shape[1] % k.shape[1] == 0, "Number of heads in key/value must divide number of heads in query")
        _check_common(q, k, v, *offsets)

    def check_efficient(q, k, v, bias, *offsets):
        _check(q.ndim == 4 and len(q) == 1 and bias is None, "cu_seqlen only supports batch_size=1, and no bias")
        _check(q.shape[2] == k.shape[2] == v.shape[2], "query, key and value must have the same number of heads")
        _check(q.itemsize <= 4 and (sm >= 80 or q.dtype != torch.bfloat16), "cutlassF: no kernel found to launch!")
        _check(q.shape[3] * q.itemsize % 16 == 0, "query is not correctly aligned (strideH)")
        _check_common(q, k, v, *offsets)

    def flash(q, k, v, cu_q, cu_k, max_q, max_k, p, causal, debug, *, scale=None, window_size_left=None, **_):
        counts["flash varlen"] += 1
        with one_kernel("flash_varlen"):
            check_flash(q, k, v, cu_q, cu_k, max_q, max_k)
            seed = int(torch.randint(1 << 30, ())) if p else 0
            out, sums = _forward(q, k, v, cu_q, cu_k, scale, causal, window_size_left, p, seed)
            return out, torch.cat(sums, 1).cuda(), torch.tensor([seed, 0]).cuda(), q.new_empty(()), q.new_empty(0)

    def flash_backward(
        g, q, k, v, out, sums, cu_q, cu_k, max_q, max_k, p, causal, state, unused, *, scale=None, **more
    ):
        with one_kernel("flash_varlen_backward"):
            check_flash(q, k, v, cu_q, cu_k, max_q, max_k)
            rule = causal, more.get("window_size_left"), p, int(state[0])
            return _backward(g, q, k, v, out, sums.split(cu_q.diff().tolist(), 1), cu_q, cu_k, scale, *rule)

    def mask_rule(kind, window):
        return {0: False, 1: "top left", 2: True}[kind], None if window is None else window - 1, 0.0, 0

    def efficient(q, k, v, bias, cu_q, cu_k, max_q, max_k, p, kind, wants_sums=False, *, scale=None, **more):
        counts["efficient varlen"] += 1
        with one_kernel("efficient_varlen"):
            check_efficient(q, k, v, bias, cu_q, cu_k, max_q, max_k)
            _check(not p, "dropout is not simulated for this kernel")
            out, sums = _forward(q[0], k[0], v[0], cu_q, cu_k, scale, *mask_rule(kind, more.get("window_size")))
            width = -(-max_q // 32) * 32 if wants_sums else 0
            sums = torch.stack([torch.nn.functional.pad(each, (0, width - each.shape[1])) for each in sums])
            return out[None], sums.cuda(), torch.tensor(0), torch.tensor(0), max_q, max_k

    def efficient_backward(g, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, sums, p, seed, at, kind, need, **more):
        with one_kernel("efficient_varlen_backward"):
            check_efficient(q, k, v, bias, cu_q, cu_k, max_q, max_k)
            workspaces.append((len(cu_q) - 1) * q.shape[2] * max_q * q.shape[3] * 4)
            _check(sums.shape[2] >= max_q, "logsumexp was not computed in forward")
            operands, rule = (x[0] for x in (g, q, k, v, out)), mask_rule(kind, more.get("window_size"))
            return *(x[None] for x in _backward(*operands, sums, cu_q, cu_k, more.get("scale"), *rule)), None

    aten.impl("_flash_attention_forward", flash, "CUDA")
    aten.impl("_flash_attention_backward", flash_backward, "CUDA")
    aten.impl("_efficient_attention_forward", efficient, "CUDA")
    aten.impl("_efficient_attention_backward", efficient_backward, "CUDA")
