"""The failures a user can cause or mend. Each message names the cause and the remedy."""


class Error(Exception):
    """Base of every expected failure."""


class ModelError(Error):
    """The model cannot be found, read or run."""


class UnsupportedError(ModelError):
    """A sound file that has things which we do not run."""

    def __init__(self, lacks: list[str], remedy: str = "", what: str = "The model") -> None:
        self.lacks, self.remedy, self.what = list(dict.fromkeys(lacks)), remedy, what
        super().__init__(self.lacks, remedy, what)

    def __str__(self) -> str:
        lacks = "; ".join(self.lacks)
        return f"{self.what} is not supported: it has {lacks}. {self.remedy}".rstrip()


class InputError(Error, ValueError):
    """An argument, a prompt or a chat is not acceptable."""


class FieldError(InputError):
    """One named field of a request is not acceptable."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class ContextError(InputError):
    """The tokens do not fit in the context."""

    def __init__(self, *message: object, tokens: int | None = None, context: int | None = None):
        """`tokens` are the prompt's, or as many as it has at least."""
        super().__init__(*message)
        self.tokens, self.context = tokens, context


class BudgetError(Error):
    """The memory allowed or available is too small."""


class DeviceError(Error):
    """The GPU or its driver cannot be used, or a computation gave no finite result."""


class StorageError(Error):
    """Reading or writing a file failed."""


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote inside a sentence of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".")[:200] or type(error).__name__


def closed_model() -> InputError:
    return InputError("The model is closed. Load it again to use it.")
