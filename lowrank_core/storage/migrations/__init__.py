"""The only code that knows older formats. Each module turns a piece of its version into one of the next."""

from collections.abc import Sequence

from lowrank_core.comm.agreement import gather_json
from lowrank_core.layout.shard import Layout
from lowrank_core.storage.parts import Piece

from . import version_1, version_2

_UPGRADES = {1: version_1.upgrade, 2: version_2.upgrade}


def upgrade(piece: Piece) -> Piece:
    """Return the piece in today's format. No tensor is read or copied."""
    while piece["format_version"] in _UPGRADES:
        piece = _UPGRADES[piece["format_version"]](piece)
    return piece


def fit_to(layout: Layout, pieces: Sequence[Piece], stored_version: int) -> Sequence[Piece]:
    """Collective. Return upgraded pieces that have what this rank needs, where its own piece once had."""
    if all(gather_json(stored_version < 3 and len(pieces) == 1)):
        return [version_2.move_residuals(pieces[0], layout)]
    return pieces
