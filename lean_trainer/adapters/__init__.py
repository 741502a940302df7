"""Model preparation, fused LoRA, QA-LoRA and quantised weights."""
