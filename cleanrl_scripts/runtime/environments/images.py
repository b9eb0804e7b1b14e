"""Observations as images: their way to 256 levels, and a watch on what that way leaves of them."""

from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import BROKEN, BadInput
from .spaces import frames_in, images_in, is_bounded, is_grid, part_at, parts_of, path_of, unflattenable, with_parts

NATURE_SIDE = 36  # the smallest frame that the usual convolutions take
FEW_LEVELS = 4  # frames whose pixels move by less than this, of 256, are nearly constant
LEAST_RANGE = 16  # levels that an image in units of its own must span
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


def parts_problem(space: Any) -> str | None:
    """For a script that takes images among other parts."""
    if not parts_of(space):
        return image_problem(space)
    if reason := unflattenable(space):
        return f"cannot flatten the observations, {reason}; give them a fixed size with --wrappers"
    if not images_in(space):
        return f"this script needs images (HW, HWC or CHW), and there is none in {space}"
    for keys, part in images_in(space).items():
        if problem := image_problem(part):
            return f"in the key {path_of(keys)} of the observations: {problem}"
    return None


def size_of(space: Any) -> tuple[int, int]:
    """The height and the width of an HW, HWC or CHW image."""
    shape = (*space.shape, 1)[:3]
    channels_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[2] > max(shape[0], 4))
    return (shape[1], shape[2]) if channels_first else (shape[0], shape[1])


class Camera:
    """One image of each observation as uint8, with each pixel's bounds at 0 and 255.

    Unless it is `strict`, uint8 images stay as they are, and others are clipped to their bounds.
    """

    def __init__(self, space: Any, keys: tuple, strict: bool) -> None:
        self.own_space, self.place = space, f" {path_of(keys)}" if keys else ""
        self.low, high = space.low.astype(np.float64), space.high
        self.scale = 255 / np.where(high > self.low, high - self.low, 1)
        spans_a_byte = not self.low.any() and (high == 255).all()
        self.strict, self.scales = strict, space.dtype != np.uint8 or (strict and not spans_a_byte)
        self.space = gym.spaces.Box(0, 255, space.shape, np.uint8)

    def see(self, observation: Any) -> np.ndarray:
        image = np.asarray(observation)
        if self.strict and image.ndim > 1 and image.squeeze().shape != self.low.squeeze().shape:
            problem = f"has the shape {image.shape}, but observation_space declares {self.low.shape}"
            raise ValueError(f"{BROKEN}its image{self.place} {problem}; make the two agree")
        self.own_image = image.reshape(self.low.shape)
        self.image = self.as_bytes(self.own_image)
        return self.image

    def as_bytes(self, image: np.ndarray) -> np.ndarray:
        if not self.scales:
            return image.astype(np.uint8, copy=False)
        scaled = (image - self.low) * self.scale
        if np.isnan(scaled).any():
            raise ValueError(f"{BROKEN}its image{self.place} holds a NaN")
        if self.strict and not -1 <= scaled.min() <= scaled.max() <= 256:  # one level is left for rounding
            value = image.flat[np.abs(scaled - 127.5).argmax()]
            problem = f"its image{self.place} holds {value!s}, outside the bounds of {self.own_space}"
            raise ValueError(f"{BROKEN}{problem}, by which it is scaled; declare the true bounds")
        return scaled.clip(0, 255).round().astype(np.uint8)


class ToBytes(gym.ObservationWrapper):
    """Each image through its `Camera`. The other parts of a Dict or a Tuple stay as they are."""

    def __init__(self, env: Any, strict: bool) -> None:
        super().__init__(env)
        self.own_space, self.strict = env.observation_space, strict
        self.cameras = {keys: Camera(part, keys, strict) for keys, part in images_in(self.own_space).items()}
        spaces = {keys: camera.space for keys, camera in self.cameras.items()}
        self.observation_space = with_parts(self.own_space, self.own_space, spaces)

    def scales_bytes(self) -> bool:
        return any(camera.scales and camera.own_space.dtype == np.uint8 for camera in self.cameras.values())

    def observation(self, observation: Any) -> Any:
        images = {keys: camera.see(part_at(observation, keys)) for keys, camera in self.cameras.items()}
        return with_parts(self.own_space, observation, images)


def refuse_wide_bounds(layers: list[Any]) -> None:
    """Bounds such as those of int16 leave depth in millimetres a few levels. Colours, up to 1 or 255, may be dark."""
    for camera in (camera for layer in layers if isinstance(layer, ToBytes) for camera in layer.cameras.values()):
        least, greatest, space = camera.own_image.min(), camera.own_image.max(), camera.own_space
        is_colour = space.high.max() <= 1 or space.high.max() == 255
        if least < greatest and np.ptp(camera.image) < LEAST_RANGE and camera.scales and not is_colour:
            problem = f"its image{camera.place} runs from {least:g} to {greatest:g}, and is scaled by its bounds"
            advice = f"declare bounds that the pixels reach, and not {space}, in the environment or with --wrappers"
            raise BadInput(f"{BROKEN}{problem} to {np.ptp(camera.image) + 1} of 256 levels; {advice}")


class Swing:
    """The least and the greatest value that each pixel has had."""

    def __init__(self, image: np.ndarray) -> None:
        self.least, self.greatest = image.astype(np.float64), image.astype(np.float64)

    def see(self, image: np.ndarray) -> float:
        """Returns how far the pixel that has moved most has moved."""
        np.minimum(self.least, image, out=self.least)
        np.maximum(self.greatest, image, out=self.greatest)
        return float((self.greatest - self.least).max())


class CameraWatch:
    """Stops a run in which a camera's images change while the frames hardly do.

    Scaling, greying and resizing can each do that. It stands down for good once a frame has moved.
    """

    def __init__(self, camera: Camera) -> None:
        self.camera, self.watching, self.unseen = camera, True, 0
        self.last: np.ndarray | None = None

    def compare(self, frame: np.ndarray) -> None:
        camera, image = self.camera, self.camera.own_image
        if self.last is None:
            self.images, self.bytes, self.frames = Swing(image), Swing(camera.image), Swing(frame)
            self.last = image.copy()
        if np.array_equal(image, self.last):
            return
        self.last = image.copy()
        # The frame may hold other cameras too, which would hide what scaling has done to this one.
        moved, levels = self.images.see(image), min(self.bytes.see(camera.image), self.frames.see(frame))
        least, greatest = self.images.least.min(), self.images.greatest.max()
        self.watching = levels < FEW_LEVELS
        # Bytes may hardly move themselves. But ones and zeros that are declared to reach 255 are too faint to learn.
        is_faint = 0 < np.ptp(image.astype(np.float64)) < FEW_LEVELS
        is_kept = not camera.scales and levels >= moved / 2 and not is_faint
        self.unseen += self.watching and not is_kept and moved > NOISE * (greatest - least)
        if self.unseen >= PATIENCE:
            problem = f"change, between {least:g} and {greatest:g}, but their frames by {levels:g} of 256 levels"
            raise ValueError(f"{BROKEN}its images{camera.place} {problem}; {self.advice(moved)}")

    def advice(self, moved: float) -> str:
        if moved * self.camera.scale.min() >= FEW_LEVELS:
            return "greying or resizing loses the change, so pass --no-grayscale or a larger --screen-size"
        bounds = f"declare bounds that the pixels reach, and not {self.camera.own_space}"
        return f"{bounds}, in the environment or with --wrappers"


class LossWatch(gym.ObservationWrapper):
    """Around the stack of frames: a watch on each camera."""

    def __init__(self, env: gym.Env, source: ToBytes) -> None:
        super().__init__(env)
        self.watches = [CameraWatch(camera) for camera in source.cameras.values()]

    def observation(self, observation: Any) -> Any:
        for watch in self.watches:
            if watch.watching:
                watch.compare(frames_in(observation)[-1])
        return observation


def as_picture(image: Any) -> np.ndarray:
    """(height, width) if it is grey, and else (height, width, 3)."""
    image = np.atleast_3d(np.asarray(image, np.uint8))
    image = image.transpose(1, 2, 0) if image.shape[2] > max(image.shape[0], 4) else image
    return image[..., [0, 1, 2] if image.shape[2] > 2 else 0]


class ShowObservations(gym.ObservationWrapper):
    """For videos of an environment that cannot render: its own images, before they are resized, side by side."""

    def observation(self, observation: Any) -> Any:
        self.shown = observation
        return observation

    def render(self) -> Any:
        pictures = [as_picture(part_at(self.shown, keys)) for keys in images_in(self.observation_space)]
        if len(pictures) == 1:
            return pictures[0]
        edges = np.cumsum([0, *(picture.shape[1] for picture in pictures)])
        canvas = np.zeros((max(map(len, pictures)), edges[-1], 3), np.uint8)
        for picture, left, right in zip(pictures, edges[:-1], edges[1:], strict=True):
            canvas[: len(picture), left:right] = np.atleast_3d(picture)
        return canvas
