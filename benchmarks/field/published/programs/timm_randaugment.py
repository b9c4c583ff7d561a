"""timm's loader, with RandAugment in a worker and its prefetching wrapper. timm ships no loop."""

import exam
import timm
import timm.data
import timm.optim
import torch

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["timm_randaugment.py:train"],
    "step": ["timm_randaugment.py:train:loss"],
    "loading": ["timm_randaugment.py:train:in loader"],
    "workers": ["_utils/fetch.py:fetch"],
}


def train(model, loader, optimizer):
    for _ in range(3):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()


dataset = timm.data.create_dataset("", root=str(exam.photos()))
exam.seed()
loader = timm.data.create_loader(
    dataset,
    input_size=(3, 32, 32),
    batch_size=16,
    is_training=True,
    auto_augment="rand-m9-mstd0.5",
    re_prob=0.25,
    num_workers=1,
    device=torch.device("cpu"),
)
model = timm.create_model("test_resnet", num_classes=4)
train(model, loader, timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3))
exam.result(model.parameters())
