"""Each node trains by itself, and nodes sync the change in their weights in the background."""
