"""One run of `lean-train`, from the data to the export. Whatever can be refused is refused before the first step."""

import importlib.util
import json
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, DataCollatorForSeq2Seq, TrainerState, TrainingArguments, set_seed

from ..adapters.prepare import prepare_for_training
from ..adapters.qalora import get_qalora_model
from ..config import format_bytes, parse_bytes
from ..data.modelfile import ollama_modelfile
from ..estimate import estimate_memory
from ..models.checkpoints import restore
from ..models.export import save_merged
from ..models.load import load_model
from ..plan import counted
from ..trainer import LeanTrainer
from ..utils import system
from ..utils.distributed import is_first_rank
from ..utils.patch import swap
from . import report
from .callbacks import SavingOnSignal, TimeLeft, handling
from .folder import Folder
from .options import Settings
from .rows import SHOWN, Quiz, Rows

# For a base model, which has no chat template.
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
_LONGEST_PREVIEW = 4000  # characters


def say(*lines: object) -> None:
    if is_first_rank():
        print(*lines, sep="\n", flush=True)


def _require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ImportError(f"{purpose} needs {package}. Run `pip install {package}`.")


class Run:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.options = settings, settings.options
        self.folder = Folder(settings)
        self.folder.check_places()
        _require("matplotlib", "The plot")
        if self.options.load_in_4bit:
            _require("bitsandbytes", "--load_in_4bit")
        # Made now to check the flags and to set up the device, and again once the rows have decided the defaults.
        self.args = TrainingArguments(**settings.arguments(1, 1, has_pairs=False, evaluates=True))
        self.dtype = torch.float32
        if self.args.bf16 or self.args.fp16:
            self.dtype = torch.bfloat16 if self.args.bf16 else torch.float16

    def run(self) -> None:
        with self.folder.locked() if is_first_rank() else nullcontext():
            self._read()
            identity = self.folder.identity(self.rows.tally.digest.hexdigest())
            checkpoint = self.folder.checkpoint_for(identity)
            self._describe()
            self._build()
            if checkpoint is None:
                before = self._begin(identity)
            else:
                before = self.folder.record["before"]
                say(f"Resuming from {checkpoint}.")
            self._train(checkpoint, before)
            self._end(before)

    def _read(self) -> None:
        name, trust = self.options.model, {"trust_remote_code": self.options.trust_remote_code}
        self.config = AutoConfig.from_pretrained(name, **trust)
        self.tokenizer = tokenizer = AutoTokenizer.from_pretrained(name, **trust)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        self.rows = Rows(self.options, tokenizer, positions if isinstance(positions, int) else None, self.args.seed)
        self.quiz = Quiz.of(self.rows)
        if self.rows.has_pairs:
            _require("trl", "Training on preference pairs")

    def _describe(self) -> None:
        rows, tally = self.rows, self.rows.tally
        held_out = "none is held out" if rows.held_out is None else f"{len(rows.held_out):,} are held out"
        say(
            f"\n{counted(len(rows.train), 'pair' if rows.has_pairs else 'row')} will train, and {held_out}. The data "
            f"has {tally.tokens:,} tokens, of which {tally.targets:,} are learnt. The longest sequence has "
            f"{tally.longest:,}."
        )
        try:
            say(self._fit())
        except (ValueError, RuntimeError, NotImplementedError) as error:  # the trainer measures it in any case
            say(f"The memory that this model needs cannot be estimated ({error}).")

    def _fit(self) -> str:
        device, budget = self.args.device, self.settings.lean.memory_budget
        memory = system.capacity(device) if budget is None else parse_bytes(budget)
        estimate = estimate_memory(
            self.config,
            seq_len=self.rows.tally.longest,
            method="qlora" if self.options.load_in_4bit else "lora",
            lora_rank=self.options.rank,
            dtype=self.dtype,
            optim=self.args.optim,
            device=device.type,
            devices=self.args.world_size,
            sharding="fsdp" if self.args.fsdp else None,
        )
        sizes = f"It needs at least {format_bytes(estimate.lean.total)} of {format_bytes(memory)} on the {device.type}."
        if not estimate.fits(memory):
            return f"The run is unlikely to fit. {sizes} Try --load_in_4bit or a lower --max_length."
        streaming = estimate.streaming(memory)
        return f"The run fits. {sizes}" + f" {streaming}" * bool(streaming.host + streaming.disk)

    def _build(self) -> None:
        from peft import LoraConfig, get_peft_model

        options, rows = self.options, self.rows
        set_seed(self.args.seed)
        trust = {"trust_remote_code": options.trust_remote_code}
        model = load_model(options.model, dtype=self.dtype, load_in_4bit=options.load_in_4bit, **trust)
        lora = LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules="all-linear", task_type="CAUSAL_LM")
        width = model.get_input_embeddings().embedding_dim
        model = prepare_for_training((get_qalora_model if options.qalora else get_peft_model)(model, lora))
        arguments = self.settings.arguments(len(rows.train), width, rows.has_pairs, rows.held_out is not None)
        parts = {"train_dataset": rows.train, "eval_dataset": rows.held_out, "processing_class": self.tokenizer}
        self.trainer: Any
        if rows.has_pairs:
            from ..trl.pairs import PairTrainer, pair_arguments

            self.args = pair_arguments(options.beta, **arguments)
            self.trainer = PairTrainer(model, args=self.args, lean=self.settings.lean, **parts)
        else:
            self.args, collator = TrainingArguments(**arguments), DataCollatorForSeq2Seq(self.tokenizer)
            self.trainer = LeanTrainer(model, self.args, collator, lean=self.settings.lean, **parts)
        shown = "\n".join(str(self.trainer.preview(1)).splitlines()[:2])
        if len(shown) > _LONGEST_PREVIEW:
            shown = f"{shown[: _LONGEST_PREVIEW // 2]} ... {shown[-_LONGEST_PREVIEW // 2 :]}"
        method, dtype = "DPO" if rows.has_pairs else "LoRA", str(self.dtype).removeprefix("torch.")
        say(f"\n{shown}\n", f"{method} in {dtype}, with a learning rate of {self.args.learning_rate:g}.")

    def _begin(self, identity: dict[str, Any]) -> report.Scores:
        if self.options.verify:
            say(check := self.trainer.verify())
            if not check.ok:
                raise ValueError("The gradients differ from Trainer's, so nothing was trained.")
        before = self._scores()
        if is_first_rank():
            self.folder.begin(identity, before)
        return before

    def _scores(self) -> report.Scores:
        if self.rows.held_out is None:
            return {"metrics": {}, "answers": [], "seconds": 0.0}
        start = time.monotonic()
        metrics = {"loss": self.trainer.evaluate()["eval_loss"]}
        seconds = time.monotonic() - start
        if self.rows.has_pairs:
            metrics["preferred"] = self.trainer.state.log_history[-1]["eval_rewards/accuracies"]
        answers = self.quiz.answers(self.trainer)
        if self.quiz.is_scored:
            matches = [own == right for own, right in zip(answers, self.quiz.expected(self.tokenizer), strict=True)]
            metrics["exact_match"] = sum(matches) / len(matches)
        return {"metrics": metrics, "answers": answers[:SHOWN], "seconds": seconds}

    def _train(self, checkpoint: str | None, before: report.Scores) -> None:
        if checkpoint is not None:
            state = TrainerState.load_from_json(str(Path(checkpoint, "trainer_state.json")))
            if state.global_step >= state.max_steps:  # Trainer would take one more step
                is_best_kept = self.args.load_best_model_at_end and state.best_model_checkpoint
                restore(self.trainer.model, Path(state.best_model_checkpoint if is_best_kept else checkpoint))
                self.trainer.state = state
                return
        saving = SavingOnSignal()
        self.trainer.add_callback(saving)
        self.trainer.add_callback(TimeLeft(say, before["seconds"]))
        with handling(saving.handle):
            self.trainer.train(checkpoint)

    def _end(self, before: report.Scores) -> None:
        trainer, folder, state = self.trainer, self.folder, self.trainer.state
        history, kept = list(state.log_history), state.best_global_step if self.args.load_best_model_at_end else None
        with swap(self.args, "push_to_hub", False):  # a failed upload must not cost the export
            trainer.save_model()
        save_merged(trainer.model, folder.merged, tokenizer=self.tokenizer)
        after = self._scores()
        if is_first_rank():
            self._write_modelfile()
            report.plot(history, before["metrics"].get("loss"), kept, folder.path / "curves.png")
            results = {"step": kept or state.global_step, "before": before["metrics"], "after": after["metrics"]}
            (folder.path / "results.json").write_text(json.dumps(results, indent=1))
        if after["metrics"]:
            say(*report.comparison(self.quiz, self.tokenizer, before, after))
        if kept:
            say(f"Step {kept:,} of {state.global_step:,} was the best, and is the one that was saved.")
        say(f"\nThe adapter and curves.png are in {folder.path}, and the merged model is in {folder.merged}.")
        say(*report.serving(folder.merged))
        if self.args.push_to_hub:
            trainer.push_to_hub()
            say(f"The adapter is on the Hub as {trainer.hub_model_id}.")
        if is_first_rank():
            folder.finish()

    def _write_modelfile(self) -> None:
        """Short answers were scored by greedy decoding, so that is how they are served."""
        file = self.folder.merged / "Modelfile"
        try:
            text = ollama_modelfile(self.tokenizer, system=self.rows.system, **self.options.template_options())
        except ValueError as error:
            file.unlink(missing_ok=True)
            say(f"To serve the model with Ollama, write a Modelfile by hand: {error}")
            return
        greedy = "PARAMETER temperature 0\nPARAMETER repeat_penalty 1\n"
        file.write_text(text + greedy * self.quiz.is_scored, encoding="utf-8")
