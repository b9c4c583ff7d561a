"""ignite's supervised trainer on an ImageFolder, with a worker that keeps ahead of the model."""

import exam
import torch
from ignite.engine import create_supervised_trainer
from torchvision import datasets, models, transforms

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["engine/engine.py:_run_once_on_dataset_as_gen"],
    "step": ["engine/__init__.py:update"],
    "loading": ["data/dataloader.py:__next__", "engine/__init__.py:_prepare_batch"],
    "workers": ["_utils/fetch.py:fetch"],
}

exam.seed()
chain = transforms.Compose([transforms.RandomResizedCrop(64), transforms.ToTensor()])
photos = datasets.ImageFolder(exam.photos(), chain)
loader = torch.utils.data.DataLoader(photos, batch_size=8, shuffle=True, num_workers=1)
model = models.resnet18(num_classes=4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss()).run(loader)
exam.result(model.parameters())
