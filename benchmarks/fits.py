"""The longest sequences that are estimated to fit several cards. Usage: python -m benchmarks.fits."""

import torch
from transformers import LlamaConfig

from lean_trainer import estimate_memory

from . import harness

SHAPES = {  # the hidden size, that of the MLP, and the numbers of layers and of heads
    "3B": (3072, 8192, 28, 24),
    "8B": (4096, 14336, 32, 32),
    "32B": (5120, 27648, 64, 40),
    "70B": (8192, 28672, 80, 64),
}
RUNS = [("3B", "full"), ("8B", "qlora"), ("8B", "lora"), ("8B", "full"), ("32B", "qlora"), ("70B", "qlora")]
RUNS += [("70B", "lora")]
MACHINES = {  # the cards, the memory of each and of the host, and their compute capability
    "2 T4": (2, "15GiB", "25GiB", (7, 5)),
    "2 x 24 GB": (2, "24GB", "60GiB", (8, 6)),
    "8 H100": (8, "80GB", "1000GiB", (9, 0)),
}


def longest_row(shape, method, machine, sharding):
    hidden, inner, layers, heads = SHAPES[shape]
    devices, memory, host, capability = MACHINES[machine]
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=128256, hidden_size=hidden, intermediate_size=inner, **sizes)
    dtype = torch.bfloat16 if capability >= (8, 0) else torch.float16
    options = {"method": method, "dtype": dtype, "compute_capability": capability, "sharding": sharding}
    estimate = estimate_memory(
        config, seq_len=4096, devices=devices, stream_weights=False, offload_optimizer=False, **options
    )
    thousands = estimate.longest_row(memory, host=host) // 1000
    return f"{thousands}K" if thousands else "no"


def main():
    columns = [(machine, sharding) for machine in MACHINES for sharding in (None, "fsdp")]
    rows = [[f"{shape}, {method}", *(longest_row(shape, method, *each) for each in columns)] for shape, method in RUNS]
    print(harness.table(["Model", *(f"{machine}, {'FSDP2' if fsdp else 'DDP'}" for machine, fsdp in columns)], rows))


if __name__ == "__main__":
    main()
