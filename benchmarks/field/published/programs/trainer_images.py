"""The Hugging Face Trainer on a dataset of images, with an evaluation after each epoch."""

import datasets
import exam
import transformers

FRAMES = {  # model-labelled
    "title": "training, not evaluation",
    "loop": ["transformers/trainer.py:_inner_training_loop"],
    "step": ["transformers/trainer.py:training_step"],
    "loading": ["transformers/trainer.py:get_batch_samples", "trainer.py:_prepare_inputs"],
    "apart": ["transformers/trainer.py:evaluate"],
}


def write(folder):
    paths = sorted(exam.photos().glob("*/*.jpg"))
    columns = {
        "image": [{"bytes": path.read_bytes(), "path": None} for path in paths],
        "label": [int(path.parent.name) for path in paths],
    }
    datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).save_to_disk(folder)


def prepare(rows):
    return {**processor(rows["image"], return_tensors="pt"), "labels": rows["label"]}


photos = datasets.load_from_disk(exam.data("trainer_images", write)).with_transform(prepare)
exam.seed()
processor = transformers.ViTImageProcessor(size={"height": 64, "width": 64})
config = transformers.ViTConfig(
    image_size=64,
    patch_size=8,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=128,
    num_labels=4,
)
model = transformers.ViTForImageClassification(config)
arguments = transformers.TrainingArguments(
    "output",
    num_train_epochs=2,
    per_device_train_batch_size=16,
    eval_strategy="epoch",
    save_strategy="no",
    remove_unused_columns=False,
)
held_back = photos.select(range(32))
transformers.Trainer(model, arguments, train_dataset=photos, eval_dataset=held_back).train()
exam.result(model.parameters())
