"""Local steps: each node trains by itself, and nodes sync the change in their weights."""
