"""Keras's fit on JAX, with arrays in memory. There is no DataLoader."""

import os

import exam
import numpy as np

os.environ["KERAS_BACKEND"] = "jax"
import keras

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["jax/trainer.py:fit"],
    "step": ["jax/trainer.py:fit:self.train_function(", "jax/trainer.py:fit:on_epoch_end"],
    "loading": ["jax/trainer.py:fit:in epoch_iterator", "jax/trainer.py:_distributed_iterator"],
}

keras.utils.set_random_seed(0)
features, labels = np.random.rand(16384, 128).astype("float32"), np.random.randint(0, 4, 16384)
layers = [keras.layers.Dense(1024, activation="relu") for _ in range(3)]
model = keras.Sequential([keras.Input((128,)), *layers, keras.layers.Dense(4, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(features, labels, batch_size=512, epochs=5, verbose=2)
exam.result(model.get_weights())
