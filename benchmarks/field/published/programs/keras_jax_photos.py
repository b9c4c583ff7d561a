"""Keras's fit on JAX, with a PyDataset that calls Keras's image loader. There is no DataLoader."""

import os

import exam
import numpy as np

os.environ["KERAS_BACKEND"] = "jax"
import keras

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["jax/trainer.py:fit"],
    "step": ["jax/trainer.py:fit:self.train_function(", "jax/trainer.py:fit:on_train_batch_end"],
    "loading": ["jax/trainer.py:fit:in epoch_iterator", "jax/trainer.py:_distributed_iterator"],
}


class Photos(keras.utils.PyDataset):
    paths = sorted(exam.photos().glob("*/*.jpg"), key=lambda path: path.name)

    def __len__(self):
        return len(self.paths) // 16

    def __getitem__(self, index):
        paths = self.paths[16 * index : 16 * index + 16]
        images = [keras.utils.load_img(path, target_size=(64, 64)) for path in paths]
        pixels = np.stack([keras.utils.img_to_array(image) for image in images]) / 255
        return pixels, np.array([int(path.parent.name) for path in paths])


keras.utils.set_random_seed(0)
layers = [keras.layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32)]
head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(4, activation="softmax")]
model = keras.Sequential([keras.Input((64, 64, 3)), *layers, *head])
model.compile("adam", "sparse_categorical_crossentropy")
# This callback reads the loss at each step, so JAX does not compute while the loop loads.
model.fit(Photos(), epochs=5, verbose=2, callbacks=[keras.callbacks.TerminateOnNaN()])
exam.result(model.get_weights())
