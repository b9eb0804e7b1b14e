"""Observations as images: their way to 256 levels, and a watch on what that way leaves of them."""

from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import BROKEN
from .spaces import is_bounded, is_grid

NATURE_SIDE = 36  # the smallest frame that the usual convolutions take
FEW_LEVELS = 4  # frames whose pixels move by less than this, of 256, are nearly constant
PATIENCE = 64  # so many images may change without showing in the frames
NOISE = 0.02  # a change below this share of the images' contrast need not show


def image_problem(space: Any) -> str | None:
    if isinstance(space, gym.spaces.Dict):
        return f"this script needs images, not a Dict with the keys {list(space)}; pick the image with --wrappers"
    if not is_grid(space):
        return f"this script needs images (HW, HWC or CHW), not {space}"
    if not is_bounded(space):
        advice = "declare finite bounds that its pixels reach, or scale them with --wrappers"
        return f"images are scaled by their bounds, and {space} has none: {advice}"
    return None


def size_of(space: Any) -> tuple[int, int]:
    """The height and the width of an HW, HWC or CHW image."""
    shape = (*space.shape, 1)[:3]
    channels_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[2] > max(shape[0], 4))
    return (shape[1], shape[2]) if channels_first else (shape[0], shape[1])


class ToBytes(gym.ObservationWrapper):
    """Images as uint8, with each pixel's bounds at 0 and 255.

    Unless it is `strict`, uint8 images stay as they are, and others are clipped to their bounds.
    """

    def __init__(self, env: Any, strict: bool) -> None:
        super().__init__(env)
        self.own_image_space = space = env.observation_space
        self.low, high = space.low.astype(np.float64), space.high
        self.scale = 255 / np.where(high > self.low, high - self.low, 1)
        spans_a_byte = not self.low.any() and (high == 255).all()
        self.strict, self.scales = strict, space.dtype != np.uint8 or (strict and not spans_a_byte)
        self.observation_space = gym.spaces.Box(0, 255, space.shape, np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        image = np.asarray(observation)
        if self.strict and image.ndim > 1 and image.squeeze().shape != self.low.squeeze().shape:
            problem = f"its image has the shape {image.shape}, but observation_space declares {self.low.shape}"
            raise ValueError(f"{BROKEN}{problem}; make the two agree")
        self.own_image = image = image.reshape(self.low.shape)
        if not self.scales:
            return image.astype(np.uint8, copy=False)
        scaled = (image - self.low) * self.scale
        if np.isnan(scaled).any():
            raise ValueError(f"{BROKEN}its image holds a NaN")
        if self.strict and not -1 <= scaled.min() <= scaled.max() <= 256:  # one level is left for rounding
            value = image.flat[np.abs(scaled - 127.5).argmax()]
            problem = f"its image holds {value!s}, outside the bounds of {self.own_image_space}"
            raise ValueError(f"{BROKEN}{problem}, by which it is scaled; declare the true bounds")
        return scaled.clip(0, 255).round().astype(np.uint8)


class Swing:
    """The least and the greatest value that each pixel has had."""

    def __init__(self, image: np.ndarray) -> None:
        self.least, self.greatest = image.astype(np.float64), image.astype(np.float64)

    def see(self, image: np.ndarray) -> float:
        """Returns how far the pixel that has moved most has moved."""
        np.minimum(self.least, image, out=self.least)
        np.maximum(self.greatest, image, out=self.greatest)
        return float((self.greatest - self.least).max())


class LossWatch(gym.ObservationWrapper):
    """Around the stack of frames: stops a run whose images change while its frames hardly do.

    Scaling, greying and resizing can each do that. It stands down for good once a frame has moved.
    """

    def __init__(self, env: gym.Env, source: ToBytes) -> None:
        super().__init__(env)
        self.source, self.watching, self.unseen = source, True, 0
        self.last: np.ndarray | None = None

    def observation(self, observation: Any) -> Any:
        if self.watching:
            self.compare(self.source.own_image, observation[-1])
        return observation

    def compare(self, image: np.ndarray, frame: np.ndarray) -> None:
        if self.last is None:
            self.images, self.frames, self.last = Swing(image), Swing(frame), image.copy()
        if np.array_equal(image, self.last):
            return
        self.last = image.copy()
        moved, levels = self.images.see(image), self.frames.see(frame)
        least, greatest = self.images.least.min(), self.images.greatest.max()
        self.watching = levels < FEW_LEVELS
        # Bytes may hardly move themselves. But ones and zeros that are declared to reach 255 are too faint to learn.
        is_faint = 0 < np.ptp(image.astype(np.float64)) < FEW_LEVELS
        is_kept = not self.source.scales and levels >= moved / 2 and not is_faint
        self.unseen += self.watching and not is_kept and moved > NOISE * (greatest - least)
        if self.unseen >= PATIENCE:
            problem = f"its images change, between {least:g} and {greatest:g}, but their frames by {levels:g} of 256"
            raise ValueError(f"{BROKEN}{problem} levels; {self.advice(moved)}")

    def advice(self, moved: float) -> str:
        if moved * self.source.scale.min() >= FEW_LEVELS:
            return "greying or resizing loses the change, so pass --no-grayscale or a larger --screen-size"
        bounds = f"declare bounds that the pixels reach, and not {self.source.own_image_space}"
        return f"{bounds}, in the environment or with --wrappers"


class ShowObservations(gym.ObservationWrapper):
    """For videos of an environment that cannot render: its own images, before they are resized."""

    def observation(self, observation: Any) -> Any:
        self.image = np.atleast_3d(np.asarray(observation, np.uint8))
        return observation

    def render(self) -> Any:
        image = self.image.transpose(1, 2, 0) if self.image.shape[2] > max(self.image.shape[0], 4) else self.image
        return image[..., [0, 1, 2] if image.shape[2] > 2 else 0]
