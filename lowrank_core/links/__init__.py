"""All that crosses between nodes."""
