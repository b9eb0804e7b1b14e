"""When more threads slow an update down."""

from .interface import Flags


def batch_size_of(args: Flags) -> int:
    """Transitions in an update: as a flag gives it, or else a rollout's share."""
    rollout = args.num_envs * getattr(args, "num_steps", 1)
    return getattr(args, "batch_size", rollout // max(getattr(args, "num_minibatches", 1), 1))


def is_small(args: Flags) -> bool:
    """Whether an update is so little work that handing parts of it to other threads costs more than it saves."""
    return hasattr(args, "hidden_sizes") and batch_size_of(args) * max(args.hidden_sizes, default=0) ** 2 < 4e6
