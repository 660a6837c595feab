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


def explain_failure(error: RuntimeError, rank: int, peer: str, purpose: str) -> CommunicationError:
    """Turn what Gloo or NCCL has raised into an error that says who was being waited for, and for what."""
    if not is_lost_peer(error):
        return CommunicationError(f"A collective failed on rank {rank}, in {purpose}. The cause: {error}")
    return LostPeer(
        f"Rank {rank} lost a peer: {peer} has died or given up, in {purpose}. Restart from the last checkpoint. The "
        f"cause: {error}"
    )


@contextmanager
def explaining_failures(rank: int) -> Iterator[None]:
    """For a block that holds nothing but a collective among the devices of a node."""
    try:
        yield
    except (torch.OutOfMemoryError, CommunicationError):
        raise
    except RuntimeError as error:
        raise explain_failure(error, rank, "another rank of its node", "work inside the node") from error


@contextmanager
def explaining_first_contact(rank: int) -> Iterator[None]:
    """For a block in which ranks connect for the first time."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, OSError) as error:
        raise CommunicationError(
            f"Rank {rank} could not connect to the other ranks. Allow all TCP between the nodes. If the route to the "
            f"master is not the way to all of them, name the interface in GLOO_SOCKET_IFNAME. The cause: {error}"
        ) from error


@contextmanager
def needing_the_sites_extra() -> Iterator[None]:
    """For a block that imports `lowrank_core.sites`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise LowRankError(f'Sites need {error.name}. In the checkout, run pip install ".[sites]".') from None
