"""The trainers that the whole-run benchmarks compare, and one measured run of any of them."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from . import harness

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@dataclass(frozen=True)
class Contender:
    trainer: str = "Trainer"
    lean: dict = field(default_factory=dict)
    arguments: dict = field(default_factory=dict)
    checkpointing: dict | None = None  # its options; None is off
    flatten: bool = False
    pairwise: bool = False  # a hand-written preference loss on neighbouring sequences
    loading: dict = field(default_factory=dict)  # for `from_pretrained`; with `load_in_4bit`, for `load_model`
    onednn: bool = False  # in fp32. It speeds up only our matmuls, on some CPUs, and does nothing for a GPU


def _lean(**lean):
    return Contender("LeanTrainer", lean)


CONTENDERS = {
    "Trainer": Contender(),
    "Trainer, batch_rebalance": Contender(arguments={"train_sampling_strategy": "batch_rebalance"}),
    "Trainer, flattening": Contender(flatten=True),
    "Trainer, checkpointing": Contender(checkpointing={}),
    "Trainer, stock offload": Contender(checkpointing={"offload": True}),
    "Trainer, compiled": Contender(arguments={"torch_compile": True}),
    "Trainer, Liger": Contender(arguments={"use_liger_kernel": True}),
    "Trainer, eager experts": Contender(loading={"experts_implementation": "eager"}),
    "Trainer, batched_mm experts": Contender(loading={"experts_implementation": "batched_mm"}),
    "LeanTrainer, 4 bits": Contender("LeanTrainer", loading={"load_in_4bit": True}),
    "Unsloth": Contender("Unsloth"),
    "Unsloth, checkpointing": Contender("Unsloth", checkpointing={}),
    "SFTTrainer": Contender("SFTTrainer", checkpointing={}),  # as by default
    "LeanSFTTrainer": Contender("LeanSFTTrainer", checkpointing={}),
    **{
        name: Contender(name, checkpointing={})  # as by default
        for name in ("DPOTrainer", "LeanDPOTrainer", "GRPOTrainer", "LeanGRPOTrainer")
    },
    **{
        f"{name}, TRL's head": Contender(name, {"fused_loss": False}, checkpointing={})
        for name in ("LeanSFTTrainer", "LeanDPOTrainer", "LeanGRPOTrainer")
    },
    "Trainer, pairwise": Contender(pairwise=True),
    "LeanTrainer, pairwise": Contender("LeanTrainer", pairwise=True),
    "fused loss": _lean(regroup=False, unpad=False, fused_lora=False),
    "+ regrouping": _lean(fused_lora=False, share_prefixes=False),
    "+ shared prefixes": _lean(fused_lora=False),
    "LeanTrainer": _lean(),
    "LeanTrainer, oneDNN": Contender("LeanTrainer", onednn=True),
    "LeanTrainer, checkpointing": Contender("LeanTrainer", {"offload": "off", "tile_mlp": False}, checkpointing={}),
    "+ tiling": Contender("LeanTrainer", {"offload": "off"}, checkpointing={}),
    "+ offload": Contender("LeanTrainer", checkpointing={}),
}


def load_model(options, contender):
    """`options.model` is a name, or the fields of a config, by default Llama's, for a model with random weights."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        name = options.model
        if isinstance(name, dict) or getattr(options, "layers", None):
            name = getattr(options, "checkpoint", folder)
            save_random_model(options, name)
        return (_load_unsloth if contender.trainer == "Unsloth" else _load)(options, contender, name)


def _load(options, contender, name):
    import torch
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    dtype, extra = getattr(torch, options.dtype), {}
    if options.method == "full" and dtype == torch.float16:
        dtype = torch.float32  # a gradient scaler needs fp32 master weights
    if options.method == "qlora":
        four = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        extra = {"quantization_config": four}
    load = AutoModelForCausalLM.from_pretrained
    if "load_in_4bit" in contender.loading:
        from lean_trainer import load_model as load
    model = load(name, dtype=dtype, device_map=options.device, **extra, **contender.loading)
    if extra and contender.trainer.startswith("Lean"):
        from lean_trainer import prepare_for_training

        model = prepare_for_training(model)
    elif extra:
        model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    torch.manual_seed(0)
    if options.method == "full":
        return model
    rank = getattr(options, "rank", 16)
    return get_peft_model(
        model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    )


def save_random_model(options, folder):
    """With a tokenizer, as Unsloth wants one. A folder that has the model already is left alone."""
    if Path(folder, "tokenizer.json").exists():
        return
    if options.name.startswith("Unsloth"):
        import unsloth  # noqa: F401  before transformers, which it patches
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    if isinstance(options.model, dict):
        config = AutoConfig.for_model(**{"model_type": "llama"} | options.model)
    else:
        config = AutoConfig.from_pretrained(options.model, num_hidden_layers=options.layers)
    torch.manual_seed(0)
    with torch.device(options.device):
        AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype)).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, unk_token="<pad>"))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def _load_unsloth(options, contender, name):
    from unsloth import FastLanguageModel  # before transformers, which it patches

    import torch  # isort: skip

    checkpointing = "unsloth" if contender.checkpointing is not None else False
    model, _ = FastLanguageModel.from_pretrained(
        name,
        max_seq_length=options.max_length,
        dtype=getattr(torch, options.dtype),
        load_in_4bit=options.method == "qlora",
        full_finetuning=options.method == "full",
        use_gradient_checkpointing=checkpointing,
    )
    if options.method == "full":
        return model
    return FastLanguageModel.get_peft_model(
        model, r=16, lora_alpha=16, target_modules=PROJECTIONS, use_gradient_checkpointing=checkpointing
    )


def pad(rows):
    import torch

    def column(values, filler):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(value) for value in values], True, filler)

    return {
        "input_ids": column([row["input_ids"] for row in rows], 0),
        "attention_mask": column([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": column([row["labels"] for row in rows], -100),
    }


def _pairwise(trainer, model, inputs, return_outputs=False, num_items_in_batch=None):
    import torch.nn.functional as F

    logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:], reduction="none").sum(1)
    return -F.logsigmoid(0.001 * (losses[1::2] - losses[::2])).mean()


def _prepare(options, contender, model, rows, folder):
    """Import what is needed, and return a function that makes the trainer."""
    import transformers

    import lean_trainer
    from lean_trainer.compat import checkpointing_flag

    flag = checkpointing_flag(transformers.TrainingArguments)
    settings = {
        "output_dir": folder,
        "per_device_train_batch_size": options.batch,
        "gradient_accumulation_steps": options.accumulation,
        "max_steps": options.steps,
        "learning_rate": 1e-4,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": options.device == "cpu",
        "bf16": options.dtype == "bfloat16",
        "fp16": options.dtype == "float16",
        flag: contender.checkpointing is not None,
        f"{flag}_kwargs": contender.checkpointing or None,
    } | contender.arguments
    extra = {"lean": contender.lean | getattr(options, "lean", {})} if contender.trainer.startswith("Lean") else {}
    if algorithm := contender.trainer.removeprefix("Lean").removeprefix("Unsloth").removesuffix("Trainer"):
        import datasets
        import trl

        kind, data = getattr(lean_trainer if extra else trl, contender.trainer), datasets.Dataset.from_list(rows)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        if algorithm == "GRPO":
            settings |= {
                "max_completion_length": options.new_tokens,
                "num_generations": options.generations or options.batch,
                "beta": 0.04,
            }
            settings |= {"generation_kwargs": {"min_new_tokens": options.new_tokens}}
            extra["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
        else:
            settings["max_length"] = options.max_length
        args = getattr(trl, f"{algorithm}Config")(**settings)
        return lambda: kind(model, args=args, train_dataset=data, processing_class=tokenizer, **extra)
    kind = lean_trainer.LeanTrainer if extra else transformers.Trainer
    if contender.pairwise:
        kind, settings["train_sampling_strategy"] = type("Pairwise", (kind,), {"compute_loss": _pairwise}), "sequential"
    collator = transformers.DataCollatorWithFlattening() if contender.flatten else pad
    args = transformers.TrainingArguments(**settings)
    return lambda: kind(model, args, data_collator=collator, train_dataset=rows, **extra)


def _stored_parts(parameter):
    from lean_trainer.models.filling import parts_of

    return parts_of(parameter).values()


def measure(options, make_rows):
    """Making the trainer and training, with its start-up, probes and optimizer state."""
    contender = CONTENDERS[options.name]
    model = load_model(options, contender)
    import time

    import torch
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        ends = []

        def on_step_end(self, *args, **kwargs):
            if options.device == "cuda":
                torch.cuda.synchronize()
            self.ends.append(time.perf_counter())

    rows, positions = make_rows(options), []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: positions.append(args[0].numel()))
    torch.backends.mkldnn.enabled = contender.onednn or options.dtype != "float32"
    weights = [part for parameter in model.parameters() for part in _stored_parts(parameter)]
    for part in weights:  # they are mapped lazily
        part.view(torch.uint8).max()
    with tempfile.TemporaryDirectory() as folder:
        make_trainer = _prepare(options, contender, model, rows, folder)
        with harness.Measure(options.device) as run:
            trainer = make_trainer()
            trainer.add_callback(Clock())
            trainer.train()
        counted = sum(positions)
        check = trainer.verify() if getattr(options, "verify", False) and hasattr(trainer, "verify") else None
    steps = sorted(later - earlier for earlier, later in zip(Clock.ends, Clock.ends[1:], strict=False))
    return {
        "seconds": run.seconds,
        "step": steps[len(steps) // 2] if steps else run.seconds,  # without the first
        "mib": run.mib,
        "resident": harness.status("VmHWM") / 2**20 if run.mib == run.mib and options.device == "cpu" else run.mib,
        "plan": trainer.plan["offload"].reason if hasattr(trainer, "plan") else "",
        "weights": sum(part.nbytes for part in weights) / 2**20,
        "packs": trainer.plan["regroup"].reason if hasattr(trainer, "plan") else "",
        "positions": counted,  # checks included
        "verify": "" if check is None else f"{'ok' if check.ok else 'FAILED'}, {check.gradient_error:.1e}",
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }
