"""YOLO's predictor, streaming over a folder of photographs. There is no DataLoader."""

import exam
from ultralytics import YOLO

FRAMES = {  # model-labelled
    "title": "prediction",
    "loop": ["engine/predictor.py:stream_inference"],
    "step": ["engine/predictor.py:inference"],
    "loading": ["data/loaders.py:__next__", "engine/predictor.py:preprocess"],
}


def write(folder):
    for number, path in enumerate(2 * sorted(exam.photos().glob("*/*.jpg"))):
        (folder / f"{number}.jpg").write_bytes(path.read_bytes())


source = exam.data("ultralytics_predict", write)
exam.seed()
model = YOLO("yolo11n.yaml")
results = model.predict(source, stream=True, imgsz=96, batch=4, conf=1e-6, max_det=5, verbose=False)
exam.result([result.boxes.data for result in results])
