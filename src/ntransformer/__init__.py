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
    "Content",
    "ContextError",
    "DeviceError",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "Reasoning",
    "Result",
    "ScoredToken",
    "StorageError",
    "ToolCall",
    "__version__",
    "load",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

if TYPE_CHECKING:
    from ntransformer.engine.loading import load
    from ntransformer.engine.model import Model
    from ntransformer.engine.result import Result, ScoredToken
    from ntransformer.text.replies.events import Content, Reasoning, ToolCall
else:

    def __getattr__(name):
        """Imports the engine, and NumPy with it, only when it is first wanted."""
        module = {
            "Content": "text.replies.events",
            "Model": "engine.model",
            "Reasoning": "text.replies.events",
            "Result": "engine.result",
            "ScoredToken": "engine.result",
            "ToolCall": "text.replies.events",
            "load": "engine.loading",
        }.get(name)
        if module is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)

    def __dir__():
        return __all__
