"""The process behind one `nt_engine_t`. `library/worker.h` describes its frames."""

import logging
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from ntransformer.capi.options import read_options
from ntransformer.errors import Error, InputError

if TYPE_CHECKING:
    from ntransformer.engine.model import Model
    from ntransformer.options.loading import Options

CHANNEL = 3
GRACE_SECONDS = 5
"""For freeing the model once the host has gone."""

_OPTION, _LOAD, _GENERATE, _MORE = b"O", b"L", b"G", b"M"
_PIECE, _DONE, _FAILED = b"P", b"D", b"F"
_HEAD = struct.Struct("=cQ")
_SAMPLING = struct.Struct("=iiff")
_SIZES = struct.Struct("=iii")


def main() -> None:
    # Files of the host's that stayed open here would keep its pipes and ports from closing.
    os.closerange(CHANNEL + 1, os.sysconf("SC_OPEN_MAX"))
    os.set_inheritable(CHANNEL, False)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    threading.Thread(target=_end_with_the_host, name="host", daemon=True).start()
    with closing(_Worker(socket.socket(fileno=os.dup(CHANNEL)))) as worker:
        worker.serve()


def _end_with_the_host() -> None:
    """The main thread may be minutes into a load or a prompt."""
    watch = select.poll()
    watch.register(CHANNEL, select.POLLHUP)
    watch.poll()
    time.sleep(GRACE_SECONDS)
    os._exit(1)


class _Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._incoming = channel, channel.makefile("rb")
        self._model: Model | None = None
        self._log = logging.StreamHandler()

    def serve(self) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                kind, body = self._receive()
                try:
                    reply = _DONE, self._answer(kind, body)
                except Error as error:
                    reply = _FAILED, _c_string(str(error))
                except MemoryError:
                    reply = _FAILED, b'Out of memory. Lower the option "ram" or "ctx_size".'
                self._send(*reply)

    def close(self) -> None:
        model, self._model = self._model, None
        if model is not None:
            model.close()

    def _answer(self, kind: bytes, body: bytes) -> bytes:
        folder, text, value, *pairs = map(os.fsdecode, body[_SAMPLING.size : -1].split(b"\0"))
        with suppress(OSError):
            os.chdir(folder)
        options = read_options(dict(zip(pairs[::2], pairs[1::2], strict=True)))
        self._show_log(options.get("verbose", False))
        if kind == _OPTION:
            _check(read_options({text: value}))
            return b""
        if kind == _LOAD:
            return self._load(text, options)
        max_tokens, top_k, temperature, top_p = _SAMPLING.unpack_from(body)
        # A C float of 0.7 is 0.699999988, which could draw another token than Python's 0.7.
        options |= {"temperature": float(f"{temperature:.7g}"), "top_p": float(f"{top_p:.7g}")}
        options |= {"max_tokens": max_tokens, "top_k": top_k}
        return self._generate(text, options, streamed=kind != _GENERATE)

    def _load(self, name: str, options: dict[str, Any]) -> bytes:
        from ntransformer.engine.loading import Source
        from ntransformer.sources.ollama import chosen_store, with_store

        self.close()
        if "draft_model" in options:
            options["draft_model"] = with_store(options["draft_model"], os.environ)
            options["ollama_store"] = chosen_store(os.environ)
        source = Source(with_store(name, os.environ))
        keywords = _only(options, ("chat_template", "tokenizer_pre", "prompt_cache"))
        self._model = source.load(_engine_options(options), **keywords)
        return _SIZES.pack(source.vocabulary, source.spec.layers, source.spec.width)

    def _generate(self, text: str, options: dict[str, Any], *, streamed: bool) -> bytes:
        if self._model is None:
            raise InputError("No model is loaded. Call nt_engine_load first.")
        from ntransformer.engine.generation import Settings

        prompt = [{"role": "user", "content": text}] if options.get("chat") else text
        settings = _only(options, Settings.__annotations__)
        if not streamed:
            return _c_string(self._model.generate(prompt, **settings).text)
        with closing(self._model.stream(prompt, **settings)) as pieces:
            for piece in pieces:
                self._send(_PIECE, _c_string(piece))
                if self._receive()[0] != _MORE:
                    break
        return b""

    def _show_log(self, verbose: bool) -> None:
        logger = logging.getLogger("ntransformer")
        logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
        (logger.addHandler if verbose else logger.removeHandler)(self._log)

    def _send(self, kind: bytes, body: bytes) -> None:
        self._channel.sendall(_HEAD.pack(kind, len(body)) + body)

    def _receive(self) -> tuple[bytes, bytes]:
        kind, size = _HEAD.unpack(self._read(_HEAD.size))
        return kind, self._read(size)

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise EOFError
        return data


def _check(options: dict[str, Any]) -> None:
    from ntransformer.engine.generation import Settings, read_sampling

    settings: Any = _only(options, Settings.__annotations__)
    read_sampling(settings)
    _engine_options(options)


def _engine_options(options: dict[str, Any]) -> "Options":
    from ntransformer.options.gpunvme_variables import with_gpunvme
    from ntransformer.options.loading import Options

    chosen = _only(options, [field.name for field in fields(Options)])
    return Options(**with_gpunvme(chosen, os.environ))


def _only(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _c_string(text: str) -> bytes:
    """A NUL would hide the rest of the text from C."""
    return text.replace("\0", "\ufffd").encode(errors="replace")
