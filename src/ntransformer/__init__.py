"""Run language models that are larger than your GPU.

>>> with ntransformer.load("model.gguf") as model:
...     print(model.generate("Hello", max_tokens=32).text)
"""

import importlib
import logging
from typing import TYPE_CHECKING

from ntransformer.errors import (
    BudgetError,
    ContextError,
    DeviceError,
    Error,
    InputError,
    ModelError,
    StorageError,
)

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "ContextError",
    "DeviceError",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "Result",
    "StorageError",
    "__version__",
    "load",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

if TYPE_CHECKING:
    from ntransformer.engine.generation import Result
    from ntransformer.engine.loading import load
    from ntransformer.engine.model import Model
else:

    def __getattr__(name):
        """Imports the engine, and NumPy with it, only when it is first wanted."""
        module = {"Model": "model", "Result": "generation", "load": "loading"}.get(name)
        if module is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.engine.{module}"), name)

    def __dir__():
        return __all__
