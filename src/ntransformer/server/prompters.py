"""Lends a model's tokenizer and template, so that counting tokens never costs a load."""

import threading

from ntransformer.engine.prompts import Prompter
from ntransformer.errors import Error
from ntransformer.progress import silent
from ntransformer.protocol.api_errors import LoadError
from ntransformer.server.roster import Served
from ntransformer.server.switch import Switch


class Prompters:
    """Beside the loaded model's, it keeps the last that it had to make. For any thread."""

    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self._last: tuple[Served, Prompter] | None = None
        self._making = threading.Lock()

    def of(self, model: Served) -> Prompter:
        if (loaded := self._switch.loaded) and loaded.model is model:
            return loaded.engine.prompter
        del loaded
        with self._making:
            if self._last is None or self._last[0] is not model:
                self._last = None
                try:
                    self._last = model, model.open(silent).prompter()
                except Error as error:
                    raise LoadError(f"{model.name} could not be read. {error}") from None
            return self._last[1]
