"""A text classification pipeline of transformers, fed by a generator of long documents."""

import exam
import transformers

FRAMES = {  # model-labelled
    "title": "inference",
    "loop": ["transformers_pipeline.py:classify"],
    "step": ["pipelines/base.py:forward"],
    "loading": ["data/dataloader.py:__next__"],
}


def classify(documents):
    scores = []
    for answer in pipeline((text for text in documents), batch_size=8, truncation=True):
        scores.append(answer["score"])
    return scores


pipeline = transformers.pipeline("text-classification", str(exam.tiny_bert()), device="cpu")
exam.result([classify(exam.texts(6000, 300))])
