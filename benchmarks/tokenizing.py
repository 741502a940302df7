"""The time and memory of `tokenize_dataset` on a large file, and on one long conversation."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

import psutil
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lean_trainer import tokenize_dataset


def peak_until(done: Event) -> int:
    """Of this process and its workers, with the pages that they share counted once."""
    own, peak = psutil.Process(), 0
    while True:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_full_info().pss for each in (own, *own.children())))
        if done.wait(1):
            return peak


def measure(name: str, source: object, tokenizer: PreTrainedTokenizerBase) -> None:
    done, start = Event(), time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_until, done)
        try:
            tokenize_dataset(source, tokenizer)
        finally:
            done.set()
    print(f"| {name} | {time.perf_counter() - start:.1f} | {peak.result() >> 20:,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="A JSON Lines file, which is repeated to each size.")
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--messages", type=int, nargs="*", default=[800, 8000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer, rows = AutoTokenizer.from_pretrained(options.model), options.rows.read_bytes() + b"\n"
    exchange = [{"role": "user", "content": "And then?"}, {"role": "assistant", "content": "The story goes on."}]
    tokenize_dataset([{"messages": exchange}], tokenizer)  # for its imports
    print("| Data | Seconds | Peak MiB |\n|---|---|---|")
    for count in options.messages:
        measure(f"A conversation of {count:,} messages", [{"messages": exchange * (count // 2)}], tokenizer)
    for size in options.megabytes:
        with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
            file.writelines([rows] * max(1, round(size * 1e6 / len(rows))))
            file.flush()
            measure(f"A file of {size:,} MB", file.name, tokenizer)


if __name__ == "__main__":
    main()
