"""Rules turn a gradient into a change of the weights. Both strategies use them."""
