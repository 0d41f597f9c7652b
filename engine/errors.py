"""The ways in which the engine declines to go on. Any other exception is a fault of ours."""


class InputError(Exception):
    """The user's file or call is wrong. The message names the file and the cause; `code` is stable."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Unsupported(Exception):
    """The model may well be valid, but it needs something that the engine does not have."""

    code = "unsupported"


class Died(Unsupported):
    """The check's process was killed, and onnxruntime alone does not do that to it."""

    code = "process_died"


class NoRoom(Unsupported):
    """The folder for temporary files is full."""

    code = "storage"


def unexpected(error: Exception) -> tuple[str, str]:
    """A code and a message for any other exception. It is never put down to the user's model."""
    if isinstance(error, MemoryError):
        return "out_of_memory", "There is not enough memory for this check. A smaller batch needs less."
    return "internal", f"nodewise itself failed, and this says nothing of the model. {type(error).__name__}: {error}"
