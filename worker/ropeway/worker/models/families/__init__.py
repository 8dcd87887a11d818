"""A file for each `model_type`, which turns its config.json into a `ModelConfig`. None of them imports torch."""
