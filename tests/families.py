"""What each popular family of models gets. `python -m tests.families` writes the table in `docs/families.md`."""

import contextlib
import io
import os
import re
import tempfile

from .helpers import ROOT, arguments, collator_for, positions, pretrained, train
from .runner.test_mixers import behind_one_prompt
from .runner.test_multimodal import built
from .zoo import tiny_model

PAGE = ROOT / "docs/families.md"
FAMILIES = {
    "Llama, SmolLM": "llama",
    "Qwen3": "qwen3",
    "Qwen3-MoE": "qwen3_moe",
    "Gemma 3": "gemma3",
    "Gemma 4": "gemma4",
    "Mistral 3": "mistral3",
    "Qwen3-VL": "qwen3-vl",
    "gpt-oss": "gpt_oss",
    "Qwen3.5": "qwen3_5_text",
    "Qwen3-Next": "qwen3_next",
    "LFM2": "lfm2",
    "Nemotron-H": "nemotron_h",
    "Granite 4": "granitemoehybrid",
    "Falcon-H1": "falcon_h1",
    "Jamba": "jamba",
    "Llama 4": "llama4_text",
}
MULTIMODAL = ("gemma3", "gemma4", "mistral3", "qwen3-vl")


def row(family):
    name, rows = FAMILIES[family], behind_one_prompt(8, 60)
    model = built(name)[0] if name in MULTIMODAL else pretrained(tiny_model(name))
    with positions(model) as seen, contextlib.redirect_stdout(io.StringIO()):
        plan = train(model, rows, args=arguments(8, 1), collator=collator_for(model)).plan
    share = sum(seen) / collator_for(model)(rows)["input_ids"].numel()
    notes = re.sub(r"\. Trainer's gradient.*", "", plan["regroup"].reason).split("; ")[2:]
    cells = [
        family,
        f"{share:.0%}",
        *("yes" if plan[each].enabled else "no" for each in ("share_prefixes", "fused_loss", "fused_layers")),
    ]
    return f"| {' | '.join(cells)} | {'; '.join(notes)} |"


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        table = "".join(f"{row(family)}\n" for family in FAMILIES)
    PAGE.write_text(re.sub(r"(?m)(^\|---.*\n)(\|.*\n)*", lambda found: found[1] + table, PAGE.read_text(), count=1))


if __name__ == "__main__":
    main()
