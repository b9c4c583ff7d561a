"""litdata's streaming loader over chunks of JPEG files, under Lightning Fabric."""

import exam
import lightning
import litdata
import timm
import torch
from litdata.streaming import Cache
from PIL import Image
from torchvision.transforms import v2

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["litdata_stream.py:train"],
    "step": ["litdata_stream.py:train:loss"],
    "loading": ["litdata_stream.py:train:in loader"],
}


def write(folder):
    cache = Cache(str(folder), chunk_size=64)
    for number, path in enumerate(sorted(exam.photos().glob("*/*.jpg"))):
        cache[number] = {"image": Image.open(path), "label": int(path.parent.name)}
    cache.done()
    cache.merge()


def augment(sample):
    return crop(sample["image"]), sample["label"]


def train(model, loader, optimizer):
    for _ in range(4):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            fabric.backward(loss)
            optimizer.step()


folder = exam.data("litdata", write)
exam.seed()
crop = v2.Compose([v2.RandomResizedCrop(64), v2.ToDtype(torch.float32, scale=True)])
stream = litdata.StreamingDataset(str(folder), shuffle=True, transform=augment)
fabric = lightning.Fabric(accelerator="cpu")
model = timm.create_model("test_resnet", num_classes=4)
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
train(model, litdata.StreamingDataLoader(stream, batch_size=16), optimizer)
exam.result(model.parameters())
