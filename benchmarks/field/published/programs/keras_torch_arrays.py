"""Keras's fit on torch, with arrays in memory."""

import os

import exam
import numpy as np

os.environ["KERAS_BACKEND"] = "torch"
import keras

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["torch/trainer.py:fit"],
    "step": ["torch/trainer.py:train_step"],
    "loading": ["torch/trainer.py:fit:in epoch_iterator"],
}

keras.utils.set_random_seed(0)
images, labels = np.random.rand(2048, 32, 32, 3).astype("float32"), np.random.randint(0, 4, 2048)
layers = [keras.layers.Conv2D(width, 3, activation="relu") for width in (16, 32)]
head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(4, activation="softmax")]
model = keras.Sequential([keras.Input((32, 32, 3)), *layers, *head])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(images, labels, batch_size=32, epochs=6, verbose=2)
exam.result(weight.value for weight in model.weights)
