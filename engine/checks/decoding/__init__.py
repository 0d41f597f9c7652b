"""Running a model through its cache or state, step by step. docs/decoders.md gives the method."""
