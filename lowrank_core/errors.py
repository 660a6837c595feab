"""The package's errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_SIGNS_OF_A_LOST_PEER = ("closed by peer", "reset by peer", "timed out", "broken pipe", "remote process exited")


class LowRankError(ValueError):
    """A setting, model, layout or file that lowrank cannot use. The message names the cause and the fix."""


class CommunicationError(RuntimeError):
    """A collective failed. The message ends with what Gloo or NCCL said."""


class LostPeer(CommunicationError):
    """The collective failed because another rank died or went silent."""


def is_lost_peer(error: BaseException) -> bool:
    return any(sign in str(error).lower() for sign in _SIGNS_OF_A_LOST_PEER)


@contextmanager
def explaining_failures(rank: int) -> Iterator[None]:
    """For a block that holds nothing but a collective."""
    try:
        yield
    except (torch.OutOfMemoryError, CommunicationError):
        raise
    except RuntimeError as error:
        if not is_lost_peer(error):
            raise CommunicationError(f"A collective failed on rank {rank}. The cause: {error}") from error
        raise LostPeer(
            f"Rank {rank} lost a peer: another worker died, or did not reach this step within the process group's "
            f"timeout. Restart from the last checkpoint. The cause: {error}"
        ) from error


@contextmanager
def explaining_first_contact(rank: int) -> Iterator[None]:
    """For a block in which ranks connect for the first time."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CommunicationError(
            f"Rank {rank} could not connect to the other ranks. Allow all TCP between the nodes, and name the "
            "interface that reaches them in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME. The cause: "
            f"{error.__cause__ or error}"
        ) from error
