"""The frames and the network of sac_pixels.py, as Stable-Baselines3 takes them. Importing this imports that library."""

import importlib
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class PixelObservation(gym.ObservationWrapper):
    """Stacks as the encoder takes them, so that no update has to rearrange them.

    The leading axis of 1 keeps SB3 from scaling and transposing them. It cannot take an empty vector.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        stack, height, width, colours = env.observation_space["frames"].shape
        spaces: dict[str, gym.Space] = {"pixels": gym.spaces.Box(0, 255, (1, height, width, colours * stack), np.uint8)}
        if gym.spaces.flatdim(env.observation_space["vector"]):
            spaces["vector"] = env.observation_space["vector"]
        self.observation_space = gym.spaces.Dict(spaces)

    def observation(self, observation: Any) -> dict[str, np.ndarray]:
        return as_pixels(observation)


def as_pixels(views: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    _, height, width, _ = views["frames"].shape
    pixels = np.moveaxis(views["frames"], 0, -1).reshape(1, height, width, -1)
    return {"pixels": pixels} | ({"vector": views["vector"]} if views["vector"].size else {})


class FeaturesExtractor(BaseFeaturesExtractor):
    """The script's own encoder and trunk. As is SB3's default, the actor and the critics each train one."""

    def __init__(self, space: gym.spaces.Dict, script: str, args: Any) -> None:
        module = importlib.import_module(script)
        views = {"frames": space["pixels"], "vector": space.get("vector", gym.spaces.Box(0, 1, (0,)))}
        encoder = module.Encoder(views, args.channels).to(memory_format=torch.channels_last)
        trunk = module.Trunk(encoder, args.image_features)
        super().__init__(space, trunk.features)
        self.encoder, self.trunk = encoder, trunk

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        pixels = observations["pixels"][:, 0]
        return self.trunk(self.encoder(pixels, observations.get("vector", pixels.new_zeros(len(pixels), 0))))
