"""The only code that knows older formats. Each module turns a piece of its version into one of the next."""

from lowrank_core.storage.parts import Piece

from . import version_1, version_2

_UPGRADES = {1: version_1.upgrade, 2: version_2.upgrade}


def upgrade(piece: Piece) -> Piece:
    """Return the piece in today's format. No tensor is read or copied."""
    while piece["format_version"] in _UPGRADES:
        piece = _UPGRADES[piece["format_version"]](piece)
    return piece
