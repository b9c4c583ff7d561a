"""Lightning's Trainer on an ImageFolder with one worker, and validation after each epoch."""

import exam
import lightning
import torch
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, models
from torchvision.transforms import v2

FRAMES = {  # model-labelled
    "title": "training, not validation",
    "loop": ["loops/training_epoch_loop.py:run"],
    "step": ["optimization/automatic.py:run"],
    "loading": ["loops/fetchers.py:__next__", "strategies/strategy.py:batch_to_device"],
    "workers": ["_utils/fetch.py:fetch"],
    "apart": ["loops/evaluation_loop.py:run"],
}


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = models.shufflenet_v2_x0_5(num_classes=4)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


exam.seed()
chain = [v2.ColorJitter(0.3, 0.3, 0.3), v2.RandomResizedCrop(48), v2.ToImage()]
chain.append(v2.ToDtype(torch.float32, scale=True))
photos = datasets.ImageFolder(exam.photos(), v2.Compose(chain))
training = DataLoader(
    Subset(photos, range(0, 512, 2)), 16, shuffle=True, num_workers=1, persistent_workers=True
)
validation = DataLoader(Subset(photos, range(1, 512, 32)), 8)
model = Classifier()
trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False)
trainer.fit(model, training, validation)
exam.result(model.parameters())
