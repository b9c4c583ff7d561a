"""stable-baselines3's DQN, on a replay buffer of normalised frames. There is no DataLoader."""

import exam
import gymnasium
import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

FRAMES = {  # model-labelled
    "title": "the gradient steps, not the collection of experience",
    "loop": ["dqn/dqn.py:train"],
    "step": ["dqn/dqn.py:train:backward()"],
    "loading": ["dqn/dqn.py:train:replay_buffer.sample("],
}


class Noise(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (4, 32, 32))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return np.random.rand(4, 32, 32), {}

    def step(self, action):
        return np.random.rand(4, 32, 32), float(action == 0), False, False, {}


world = VecNormalize(DummyVecEnv([Noise]))
agent = DQN("MlpPolicy", world, buffer_size=1000, learning_starts=1000, seed=0)
agent.learn(1000)
agent.train(gradient_steps=500, batch_size=128)
exam.result(agent.policy.parameters())
