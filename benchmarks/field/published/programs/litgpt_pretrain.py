"""litgpt's pretraining, which compiles its model and accumulates gradients, on litdata's tokens."""

import sys

import exam
import litgpt.pretrain
import torch
from litdata.streaming import Cache, TokensLoader
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import LitData

FRAMES = {  # model-labelled
    "title": "training, not validation",
    "loop": ["litgpt/pretrain.py:fit"],
    "step": ["litgpt/pretrain.py:fit:optimizer.step()", "litgpt/pretrain.py:fit:clip_gradients"],
    "loading": [
        "litgpt/pretrain.py:fit:in train_iterator",
        "litgpt/pretrain.py:fit:= train_data[",
    ],
    "apart": ["litgpt/pretrain.py:validate"],
}


def write(folder):
    exam.seed()
    cache = Cache(str(folder), chunk_size=129 * 512, item_loader=TokensLoader())
    for number in range(512):
        cache[number] = torch.randint(0, 2048, (129 * 8,), dtype=torch.int32)
    cache.done()
    cache.merge()


torch.compiler.set_stance(force_backend="eager")  # building kernels would outlast the loop
sys.argv[1:] = ["tiny"]  # litgpt parses the command line again as it saves
config = litgpt.Config(block_size=128, n_layer=1, n_embd=128, n_head=4, padded_vocab_size=2048)
litgpt.pretrain.setup(
    "tiny",
    model_config=config,
    precision="32-true",
    data=LitData(exam.data("litgpt", write), num_workers=0),
    train=TrainArgs(
        global_batch_size=16,
        micro_batch_size=8,
        max_tokens=128 * 16 * 64,
        max_norm=1.0,
        lr_warmup_steps=10,
        log_interval=8,
    ),
    eval=EvalArgs(interval=1000, max_iters=2, final_validation=False),
    devices=1,
    logger_name="csv",
)
saved = torch.load("out/pretrain/final/lit_model.pth", weights_only=False)
exam.result(saved["model"].values())
