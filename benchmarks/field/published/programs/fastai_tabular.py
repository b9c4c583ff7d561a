"""fastai's Learner on a table, through fastai's own kind of DataLoader."""

import exam
import numpy as np
import pandas as pd
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner

FRAMES = {  # model-labelled
    "title": "training, not validation",
    "loop": ["fastai/learner.py:_do_epoch_train"],
    "step": ["fastai/learner.py:_do_one_batch"],
    "loading": ["data/load.py:__iter__", "fastai/learner.py:_set_device"],
}

exam.seed()
numbers = {f"number{column}": np.random.randn(20000) for column in range(20)}
kinds = {f"kind{column}": np.random.randint(0, 30, 20000) for column in range(6)}
table = pd.DataFrame({**numbers, **kinds, "label": np.random.choice(["no", "yes"], 20000)})
loaders = TabularDataLoaders.from_df(
    table,
    procs=[Categorify, Normalize],
    cat_names=list(kinds),
    cont_names=list(numbers),
    y_names="label",
    valid_idx=list(range(1000)),
    bs=256,
)
learner = tabular_learner(loaders)
learner.fit_one_cycle(9)
exam.result(learner.model.parameters())
