"""stable-baselines3's SAC, training on a full replay buffer. There is no DataLoader."""

import exam
from stable_baselines3 import SAC

FRAMES = {  # model-labelled
    "title": "the gradient steps, not the collection of experience",
    "loop": ["sac/sac.py:train"],
    "step": ["sac/sac.py:train:backward()"],
    "loading": ["sac/sac.py:train:replay_buffer.sample("],
}

agent = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1000, learning_starts=1000, seed=0)
agent.learn(1000)
agent.train(gradient_steps=400, batch_size=256)
exam.result(agent.policy.parameters())
