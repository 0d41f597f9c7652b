"""Model and tensor files, read into the engine's own types."""
