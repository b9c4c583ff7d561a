"""SentenceTransformer.encode, which tokenizes each batch in its loop. There is no DataLoader."""

import exam
from sentence_transformers import SentenceTransformer

FRAMES = {  # model-labelled
    "title": "encoding",
    "loop": ["model.py:encode"],
    "step": ["model.py:forward"],
    "loading": ["model.py:preprocess", "tensor.py:batch_to_device"],
}

folder = exam.tiny_bert()
exam.seed()
model = SentenceTransformer(str(folder), device="cpu")
exam.result([model.encode(exam.texts(15000, 60), batch_size=32)])
