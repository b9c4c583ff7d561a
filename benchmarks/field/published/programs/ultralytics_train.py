"""YOLO's own trainer, with mosaics, and validation after each epoch."""

import exam
from ultralytics import YOLO, utils

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["engine/trainer.py:_do_train"],
    "step": ["nn/tasks.py:loss"],
    "loading": ["data/build.py:__iter__", "detect/train.py:preprocess_batch"],
    "apart": ["engine/trainer.py:validate", "engine/trainer.py:final_eval"],
}

MODEL = """
nc: 4
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
head:
  - [[3], 1, Detect, [nc]]
"""


def write(folder):
    for split, count in (("train", 512), ("val", 16)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for number in range(count):
            (folder / f"images/{split}/{number}.jpg").write_bytes(exam.jpeg(number))
            (folder / f"labels/{split}/{number}.txt").write_text(f"{number % 4} 0.5 0.5 0.3 0.4\n")
    splits = "train: images/train\nval: images/val"
    (folder / "data.yaml").write_text(f"path: {folder}\n{splits}\nnames: [a, b, c, d]\n")
    (folder / "tiny.yaml").write_text(MODEL)


folder = exam.data("ultralytics", write)
(utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # or it downloads this font, for plots that are off
exam.seed()
model = YOLO(folder / "tiny.yaml", task="detect")
model.train(
    data=folder / "data.yaml", epochs=3, imgsz=128, batch=8, device="cpu", plots=False, amp=False
)
exam.result(model.model.parameters())
