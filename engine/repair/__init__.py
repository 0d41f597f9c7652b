"""Edits that turn a failing check green. Nothing here is trusted: the checks judge every candidate."""
