"""CNTK v2 files, read as graphs. docs/cntk.md has the format."""
