"""SentenceTransformerTrainer on pairs of long texts, which its collator tokenizes."""

import datasets
import exam
import sentence_transformers as st
from sentence_transformers.sentence_transformer import losses

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["transformers/trainer.py:_inner_training_loop"],
    "step": ["transformers/trainer.py:training_step"],
    "loading": ["transformers/trainer.py:get_batch_samples", "trainer.py:_prepare_inputs"],
}

folder = exam.tiny_bert()
exam.seed()
model = st.SentenceTransformer(str(folder), device="cpu")
pairs = {"query": exam.texts(3000, 12, seed=1), "passage": exam.texts(3000, 400, seed=2)}
st.SentenceTransformerTrainer(
    model=model,
    args=st.SentenceTransformerTrainingArguments(
        "output", num_train_epochs=1, per_device_train_batch_size=16, save_strategy="no"
    ),
    train_dataset=datasets.Dataset.from_dict(pairs),
    loss=losses.MultipleNegativesRankingLoss(model),
).train()
exam.result(model.parameters())
