"""The Hugging Face Trainer on tokenized text, with gradient accumulation and checkpoints."""

import datasets
import exam
import numpy as np
import transformers

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["transformers/trainer.py:_inner_training_loop"],
    "step": ["transformers/trainer.py:training_step"],
    "loading": ["transformers/trainer.py:get_batch_samples", "trainer.py:_prepare_inputs"],
}

exam.seed()
tokens = np.random.randint(0, 2000, (1024, 64))
config = transformers.GPT2Config(vocab_size=2000, n_positions=64, n_embd=128, n_layer=2, n_head=4)
model = transformers.GPT2LMHeadModel(config)
arguments = transformers.TrainingArguments(
    "output",
    max_steps=80,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    logging_steps=10,
    save_steps=10,
    save_total_limit=1,
)
rows = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
transformers.Trainer(model, arguments, train_dataset=rows).train()
exam.result(model.parameters())
