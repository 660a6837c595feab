"""Moves bytes, and knows no matrices: collectives in a node, agreement, and the link between nodes."""
