"""The failures a user can cause or mend. Each message names the cause and the remedy."""


class Error(Exception):
    """Base of every expected failure."""


class ModelError(Error):
    """The model cannot be found, read or run."""


class InputError(Error, ValueError):
    """An argument, a prompt or a chat is not acceptable."""


class ContextError(InputError):
    """The tokens do not fit in the context."""


class BudgetError(Error):
    """The memory allowed or available is too small."""


class DeviceError(Error):
    """The GPU or its driver cannot be used, or a computation gave no finite result."""


class StorageError(Error):
    """Reading or writing a file failed."""
