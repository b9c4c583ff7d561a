"""torchrl's replay buffer, with transforms, and its DQN loss. There is no DataLoader."""

import exam
import torch
from tensordict import TensorDict
from torchrl import data, envs, modules, objectives

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["torchrl_replay.py:train"],
    "step": ["torchrl_replay.py:train:loss"],
    "loading": ["torchrl_replay.py:train:buffer.sample("],
}


def train(objective, buffer, optimizer):
    for _ in range(500):
        batch = buffer.sample()
        optimizer.zero_grad()
        objective(batch)["loss"].backward()
        optimizer.step()


exam.seed()
frames = torch.randint(0, 255, (1001, 64, 64, 3), dtype=torch.uint8)
ends = torch.zeros(1000, 1, dtype=torch.bool)
after = {"pixels": frames[1:], "reward": torch.rand(1000, 1), "done": ends, "terminated": ends}
actions = torch.eye(4, dtype=torch.long)[torch.randint(0, 4, (1000,))]
buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(1000), batch_size=64)
buffer.extend(TensorDict({"pixels": frames[:-1], "action": actions, "next": after}, [1000]))
keys = ["pixels", ("next", "pixels")]
buffer.append_transform(envs.ToTensorImage(in_keys=keys))
buffer.append_transform(envs.Resize(40, 40, in_keys=keys))
network = torch.nn.Sequential(
    torch.nn.Conv2d(3, 16, 8, 4), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(1296, 4)
)
actor = modules.QValueActor(network, in_keys=["pixels"], action_space="one_hot")
objective = objectives.DQNLoss(actor, action_space="one_hot", delay_value=False)
train(objective, buffer, torch.optim.Adam(objective.parameters()))
exam.result(objective.parameters())
