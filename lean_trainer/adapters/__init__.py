"""Model preparation, QA-LoRA, and merging adapters for export."""
