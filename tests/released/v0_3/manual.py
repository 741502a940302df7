"""A program made of the Python blocks of release 0.3.0's README and manual, as they stood. It must never be edited.

Each function is one block. Its arguments are the names that the manual introduces, and NAME is its example model.
"""


def readme_0(NAME, model, tokenizer, args, data, collator, batch):
    from lean_trainer import LeanTrainer  # in place of transformers' Trainer

    trainer = LeanTrainer(model=model, args=args, train_dataset=data, data_collator=collator)
    print(trainer.verify())  # optional: compare every gradient with Trainer's, on your own first batch
    trainer.train()
    return locals()


def tasks_0(NAME, model, tokenizer, args, data, collator, batch):
    from transformers import DataCollatorForSeq2Seq

    from lean_trainer import LeanTrainer, tokenize_dataset

    system = {"role": "system", "content": "Name the capital."}
    chats = [
        [system, {"role": "user", "content": country}, {"role": "assistant", "content": capital}]
        for country, capital in [
            ("Peru", "Lima"),
            ("Ghana", "Accra"),
            ("New Zealand", "Wellington"),
            ("Norway", "Oslo"),
        ]
    ]
    data = tokenize_dataset([{"messages": messages} for messages in chats], tokenizer)
    trainer = LeanTrainer(model, args, DataCollatorForSeq2Seq(tokenizer), data, processing_class=tokenizer)

    print(trainer.preview(1))
    print(trainer.verify())
    trainer.train()
    print(trainer.plan)
    return locals()


def tasks_1(NAME, model, tokenizer, args, data, collator, batch):
    import torch
    from peft import LoraConfig, get_peft_model

    from lean_trainer import LeanTrainer, load_model, prepare_for_training

    model = load_model(NAME, dtype=torch.bfloat16, load_in_4bit=True)
    model = prepare_for_training(get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")))
    LeanTrainer(model, args, collator, data, lean={"memory_budget": "14GB"}).train()
    return locals()


def tasks_2(NAME, model, tokenizer, args, data, collator, batch):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig

    from lean_trainer import LeanDPOTrainer

    pairs = Dataset.from_list([{"prompt": "Two and two make", "chosen": " four.", "rejected": " five, I think."}] * 8)
    trainer = LeanDPOTrainer(
        model,
        args=DPOConfig("outputs", max_steps=2, bf16=False, gradient_checkpointing=False),
        train_dataset=pairs,
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, target_modules="all-linear"),
    )
    trainer.train()
    return locals()


def tasks_3(NAME, model, tokenizer, args, data, collator, batch):
    from lean_trainer import LeanTrainer, estimate_memory

    estimate = estimate_memory(NAME, seq_len=8192, method="qlora")
    print(estimate.longest_row("15GB"))
    LeanTrainer(model, args, collator, data, lean={"memory_budget": "15GB"}).train()
    return locals()


def tasks_4(NAME, model, tokenizer, args, data, collator, batch):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from lean_trainer import LeanTrainer, save_merged

    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    LeanTrainer(model, args, collator, data).train()
    save_merged(model, "merged", tokenizer=tokenizer)
    served = AutoModelForCausalLM.from_pretrained("merged")
    return locals()


def data_0(NAME, model, tokenizer, args, data, collator, batch):
    from pathlib import Path

    from transformers import DataCollatorForSeq2Seq

    from lean_trainer import LeanTrainer, tokenize_dataset

    Path("capitals.csv").write_text("Question;Answer\nThe capital of Peru?;Lima\nThe capital of Ghana?;Accra\n")
    data = tokenize_dataset("capitals.csv", tokenizer, max_length=1024)
    LeanTrainer(model, args, DataCollatorForSeq2Seq(tokenizer), data).train()
    return locals()


def reference_0(NAME, model, tokenizer, args, data, collator, batch):
    from lean_trainer import LeanConfig, LeanTrainer

    trainer = LeanTrainer(model, args, collator, data, lean=LeanConfig(memory_budget="14GB"))
    trainer.train()
    assert trainer.plan["fused_loss"].enabled, trainer.plan["fused_loss"].reason
    return locals()


def reference_1(NAME, model, tokenizer, args, data, collator, batch):
    from lean_trainer import fused_linear_cross_entropy

    hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    loss = fused_linear_cross_entropy(hidden, model.lm_head.weight, batch["labels"], shift=True)
    loss.backward()
    return locals()


def reference_2(NAME, model, tokenizer, args, data, collator, batch):
    from lean_trainer import offloaded_checkpointing

    with offloaded_checkpointing(model.train(), offload="disk"):
        model(**batch).loss.backward()
    return locals()


def reference_3(NAME, model, tokenizer, args, data, collator, batch):
    from transformers import Trainer

    from lean_trainer import LabelCheckCallback

    Trainer(model, args, collator, data, callbacks=[LabelCheckCallback()]).train()
    return locals()


def trainers_0(NAME, model, tokenizer, args, data, collator, batch):
    from lean_trainer import LeanTrainer

    def mean_over_sequences(outputs, labels, num_items_in_batch=None):
        targets = labels[:, 1:]
        log_probs = outputs.logits[:, :-1].log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0]
        counted = targets != -100
        return -((log_probs * counted).sum(1) / counted.sum(1)).mean()

    trainer = LeanTrainer(model, args, collator, data, compute_loss_func=mean_over_sequences)
    trainer.train()
    assert trainer.plan["fused_loss"].enabled and trainer.plan["unpad"].enabled
    return locals()


def memory_0(NAME, model, tokenizer, args, data, collator, batch):
    from lean_trainer import LeanTrainer

    LeanTrainer(model, args, collator, data, lean={"memory_budget": "14GB"}).train()
    return locals()


def memory_1(NAME, model, tokenizer, args, data, collator, batch):
    from lean_trainer import estimate_memory

    estimate = estimate_memory(NAME, seq_len=8192, method="qlora")
    print(estimate)  # a table, beside Trainer's
    print(estimate.fits("16GB"), estimate.longest_row("16GB"), estimate.longest_row("16GB", stock=True))
    return locals()


def adapters_0(NAME, model, tokenizer, args, data, collator, batch):
    from peft import LoraConfig

    from lean_trainer import LeanTrainer, get_qalora_model

    model = get_qalora_model(model, LoraConfig(r=16, target_modules="all-linear"), group_size=32)
    LeanTrainer(model, args, collator, data).train()
    model.save_pretrained("adapter")
    return locals()


def adapters_1(NAME, model, tokenizer, args, data, collator, batch):
    import torch
    from torchao.optim import _AdamW

    from lean_trainer import LeanTrainer

    stochastic = (_AdamW, {"lr": 2e-5, "bf16_stochastic_round": True})
    LeanTrainer(model.to(torch.bfloat16), args, collator, data, optimizer_cls_and_kwargs=stochastic).train()
    return locals()


def migrating_0(NAME, model, tokenizer, args, data, collator, batch):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig

    from lean_trainer import LeanSFTTrainer

    rows = Dataset.from_list([{"prompt": "Two and two make", "completion": " four."}] * 8)
    trainer = LeanSFTTrainer(
        NAME,
        SFTConfig("outputs", max_steps=2, bf16=False),
        train_dataset=rows,
        peft_config=LoraConfig(r=16, target_modules="all-linear"),
        lean={"memory_budget": "14GB"},
    )
    trainer.train()
    return locals()
