"""flax's TrainState on grain's DataLoader, with a worker process. There is no torch.

Neither package ships a loop. This one reads the loss at each step.
"""

import exam
import grain
import numpy as np
from PIL import Image, ImageFilter

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["flax_grain_workers.py:train"],
    "step": ["flax_grain_workers.py:train:loss"],
    "loading": ["flax_grain_workers.py:train:in loader"],
    "workers": ["flax_grain_workers.py:map", "flax_grain_workers.py:random_map"],
}


class Decode(grain.transforms.Map):
    def map(self, path):
        return Image.open(path).reduce(2), int(path.parent.name)


class Blur(grain.transforms.RandomMap):
    def random_map(self, sample, rng):
        image = sample[0].filter(ImageFilter.GaussianBlur(rng.uniform(1, 3)))
        return np.asarray(image.reduce(5), np.float32) / 255, sample[1]


def train(state, step, loader):
    losses = []
    for images, labels in loader:
        state, loss = step(state, images, labels)
        losses.append(float(loss))
    return losses


def main():
    # The worker imports this file, and has no use for these.
    import jax
    import optax
    from absl import flags
    from flax import linen
    from flax.training.train_state import TrainState

    @jax.jit
    def step(state, images, labels):
        def loss(params):
            scores = state.apply_fn(params, images).mean((1, 2))
            return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value

    flags.FLAGS.mark_as_parsed()  # grain reads absl's flags
    model = linen.Sequential([linen.Conv(32, (3, 3)), linen.relu, linen.Conv(4, (3, 3))])
    params = model.init(jax.random.key(0), np.zeros((1, 48, 64, 3), np.float32))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3))
    paths = sorted(exam.photos().glob("*/*.jpg"))
    loader = grain.DataLoader(
        data_source=paths,
        sampler=grain.samplers.IndexSampler(len(paths), shuffle=True, num_epochs=2, seed=0),
        operations=[Decode(), Blur(), grain.transforms.Batch(16)],
        worker_count=1,
        read_options=grain.ReadOptions(0, 0),
    )
    exam.result([train(state, step, loader)])


if __name__ == "__main__":
    main()
