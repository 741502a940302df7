"""The loss alone, forward and backward, against other ways to compute it."""

import statistics

from . import harness


def plain(hidden, weight, labels):
    import torch.nn.functional as F

    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def _compiled():
    import torch

    return torch.compile(plain)


def _torch_chunked():
    import torch

    options = torch.nn.LinearCrossEntropyOptions()
    return lambda hidden, weight, labels: torch.nn.functional.linear_cross_entropy(
        hidden, weight, labels, options=options
    )


def _trl():
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE, _ChunkedLogProbFunction

    settings = 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ()  # no temperature, softcap, scale or metrics
    return lambda hidden, weight, labels: (
        -_ChunkedLogProbFunction.apply(hidden, weight, None, labels, *settings)[0].mean()
    )


def _liger():
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda hidden, weight, labels: loss(weight, hidden, labels)


def _cut():
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy


def _unsloth():
    import unsloth  # noqa: F401
    from unsloth_zoo.loss_utils import unsloth_fused_ce_loss

    return lambda hidden, weight, labels: unsloth_fused_ce_loss(
        None, hidden[None], weight, None, labels[None], shift_labels=False
    )


def _matmuls():
    """What any exact loss has to do, in chunks of our size, at our rate, and with nothing else."""
    import torch

    from lean_trainer.loss.chunked import default_chunk_tokens
    from lean_trainer.ops.matmul import product, product_into

    @torch.no_grad()
    def run(hidden, weight, labels):
        size = default_chunk_tokens(len(weight), weight.dtype, weight.device)
        buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
        total = torch.zeros_like(weight) if weight.requires_grad else None
        for chunk in hidden.split(size):
            logits = product_into(buffer[: len(chunk)], chunk, weight.T)
            product(logits, weight)
            if total is not None:
                product_into(total, logits.T, chunk, total)

    return run


def _lean():
    from lean_trainer import fused_linear_cross_entropy

    return fused_linear_cross_entropy


CONTENDERS = {
    "plain": lambda: plain,
    "plain, compiled": _compiled,
    "F.linear_cross_entropy": _torch_chunked,
    "TRL": _trl,
    "Liger": _liger,
    "cut-cross-entropy": _cut,
    "Unsloth": _unsloth,
    "matmuls alone": _matmuls,
    "lean_trainer": _lean,
    "lean_trainer, half masked": _lean,
}
GPU_ONLY = ("Liger", "cut-cross-entropy")


def work(options):
    loss = CONTENDERS[options.name]()
    import torch

    torch.manual_seed(0)
    like = {"device": options.device, "dtype": getattr(torch, options.dtype)}
    result = {}
    for width in options.hidden:
        hidden = torch.randn(options.tokens, width, **like).requires_grad_()
        weight = torch.randn(options.vocab, width, **like).mul_(width**-0.5)
        labels = torch.randint(options.vocab, (options.tokens,), device=options.device)
        if "half masked" in options.name:
            labels[::2] = -100
        for head in ("frozen", "trained"):
            weight.requires_grad_(head == "trained")
            runs = []
            for _ in range(1 + options.repeats):  # the first call compiles and warms up
                hidden.grad = weight.grad = None
                with harness.Measure(options.device) as run:
                    if (value := loss(hidden, weight, labels)) is not None:
                        value.backward()
                runs.append(run)
            result[f"{width} {head} ms"] = 1000 * statistics.median(run.seconds for run in runs[1:])
            result[f"{width} {head} MiB"] = max(run.mib for run in runs[1:])
    return result


def parser():
    result = harness.parser(__doc__)
    result.add_argument("--tokens", type=int, default=2048)
    result.add_argument("--hidden", type=int, nargs="+", default=[576])
    result.add_argument("--vocab", type=int, default=49152)
    result.add_argument("--repeats", type=int, default=5, help="timed calls in each process")
    return result


def main():
    options = parser().parse_args()
    if harness.serve(options, work):
        return
    harness.settle(options)
    names = [name for name in CONTENDERS if options.device == "cuda" or name not in GPU_ONLY]
    results = harness.contest("benchmarks.loss", options, names)
    print(harness.machine(options))
    for width in options.hidden:
        rows = []
        for name, runs in results.items():
            keys = [f"{width} {head} {unit}" for head in ("frozen", "trained") for unit in ("ms", "MiB")]
            cells = (
                harness.spread(runs, key, 0) if "ms" in key else f"{harness.median(runs, key):,.0f}" for key in keys
            )
            rows.append([name, harness.failure(runs)] if harness.failure(runs) else [name, *cells])
        title = f"{options.tokens:,} tokens, {width:,} x {options.vocab:,}"
        print("\n" + harness.table([title, "frozen head, ms", "MiB", "trained head, ms", "MiB"], rows))


if __name__ == "__main__":
    main()
