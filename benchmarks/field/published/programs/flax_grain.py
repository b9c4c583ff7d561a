"""A flax model on a grain MapDataset, whose threads decode ahead. There is no DataLoader.

Neither package ships a loop. This one never reads the loss, so JAX computes while it loads.
"""

import exam
import grain
import jax
import numpy as np
import optax
from flax import nnx
from PIL import Image

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["flax_grain.py:train"],
    "step": ["flax_grain.py:train:step("],
    "loading": ["flax_grain.py:train:in batches"],
    "workers": ["flax_grain.py:decode"],
}


def decode(path):
    image = Image.open(path).convert("RGB")
    small = image.resize((32, 32), Image.Resampling.LANCZOS)
    return np.asarray(small, np.float32).ravel() / 255, int(path.parent.name)


@nnx.jit
def step(model, optimizer, images, labels):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def train(model, batches, optimizer):
    for images, labels in batches:
        step(model, optimizer, images, labels)


rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(3072, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 4, rngs=rngs))
paths = grain.MapDataset.source(sorted(exam.photos().glob("*/*.jpg")))
samples = paths.shuffle(seed=0).repeat(3).map(decode)
batches = samples.to_iter_dataset(grain.ReadOptions(1, 32)).batch(16)
train(model, batches, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param))
exam.result(jax.tree.leaves(nnx.state(model)))
