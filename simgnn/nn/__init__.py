"""Encoders, processors and decoders. They operate on graphs, and contain no physics."""
