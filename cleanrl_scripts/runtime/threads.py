"""When more threads slow an update down."""

from .interface import Flags


def is_small(args: Flags) -> bool:
    """Whether an update is so little work that handing parts of it to other threads costs more than it saves."""
    return (
        hasattr(args, "hidden_sizes") and getattr(args, "batch_size", 1) * max(args.hidden_sizes, default=0) ** 2 < 4e6
    )
