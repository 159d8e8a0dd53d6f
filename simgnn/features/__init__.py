"""From a state to the network's inputs, and from its outputs back to the user's units."""
