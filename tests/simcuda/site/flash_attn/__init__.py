"""A stand-in for flash-attn on the simulated card, with its interface and its mask from the bottom right."""

import itertools

import torch

calls = []
flash_attn_with_kvcache = None


def _attend(q, k, v, scale, causal, window, softcap):
    """One sequence, as (tokens, heads, width)."""
    if q.itemsize != 2:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    with torch.autocast("cuda", enabled=False):
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        hidden = ((behind < 0) & causal) | (behind > (len(k) if window[0] < 0 else window[0]))
        weights = scores.masked_fill(hidden.cuda(), -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v).to(q.dtype)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    calls.append("padded")
    return torch.stack(
        [_attend(*each, softmax_scale, causal, window_size, softcap) for each in zip(q, k, v, strict=True)]
    )


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    calls.append("variable lengths")
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
    spans = zip(itertools.pairwise(cu_seqlens_q.tolist()), itertools.pairwise(cu_seqlens_k.tolist()), strict=True)
    rule = softmax_scale, causal, window_size, softcap
    return torch.cat([_attend(q[a:b], k[c:d], v[c:d], *rule) for (a, b), (c, d) in spans])
