"""skorch's classifier on arrays in memory, which it indexes row by row."""

import exam
import numpy as np
import skorch
from torch import nn

FRAMES = {  # model-labelled
    "title": "training, not validation",
    "loop": ["skorch/net.py:fit_loop:iterator_train"],
    "step": ["skorch/net.py:train_step"],
    "loading": ["data/dataloader.py:__next__", "data/dataloader.py:__iter__"],
}

exam.seed()
features, labels = np.random.randn(40000, 40).astype(np.float32), np.random.randint(0, 4, 40000)
net = skorch.NeuralNetClassifier(
    nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 4)),
    criterion=nn.CrossEntropyLoss,
    max_epochs=24,
    batch_size=256,
    iterator_train__shuffle=True,
)
net.fit(features, labels)
exam.result(net.module_.parameters())
