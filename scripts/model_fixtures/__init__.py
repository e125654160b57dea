"""The tiny checkpoints of each model family. Every module has a `CHECKPOINTS` list."""
