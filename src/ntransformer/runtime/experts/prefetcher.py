"""Predicts a layer's experts by running its router on the input of the layer before."""

import numpy as np
from numpy.typing import NDArray

from ntransformer.formats.quant import F32
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.experts import routers
from ntransformer.program.ops import Linear, Program, Route
from ntransformer.storage.reader import Reader

Floats = NDArray[np.float32]


class ExpertPrefetcher:
    """It only decides what is read early, so it cannot change a result."""

    def __init__(self, program: Program, reader: Reader) -> None:
        self._routers = {
            route.layer: _Router(linear, route, reader)
            for linear, route in routers(program)[1:]
            if linear.weights[0].type == F32
        }

    def predict(self, layer: int, x: Floats) -> NDArray[np.intp]:
        """[rows, used], or nothing if the router is not F32."""
        router = self._routers.get(layer)
        return router.choose(x) if router else np.empty((0, 0), np.intp)


class _Router:
    def __init__(self, linear: Linear, route: Route, reader: Reader) -> None:
        def read(tensor: Tensor) -> Floats:
            data = reader.read_small(tensor.shard, [tensor.offset], tensor.nbytes)
            return np.frombuffer(data, np.float32).reshape(tensor.shape)

        self._route, self._norm = route, linear.norm
        self._matrix = read(linear.weights[0]) * (read(linear.norm.weight) if linear.norm else 1)
        self._logit_bias = next((read(bias) for bias in linear.biases if bias), 0)
        self._score_bias = read(route.bias) if route.bias else None

    def choose(self, x: Floats) -> NDArray[np.intp]:
        with np.errstate(all="ignore"):
            # Not `@`, whose BLAS threads would fight ours for the cores.
            keys = np.einsum("rw,ew->re", x, self._matrix)
            if self._norm:
                keys /= np.sqrt((x * x).mean(1, keepdims=True) + self._norm.epsilon)
            keys += self._logit_bias
            if self._score_bias is not None:
                odds = np.exp(keys - (0 if self._route.sigmoid else keys.max(1, keepdims=True)))
                total = 1 + odds if self._route.sigmoid else odds.sum(1, keepdims=True)
                keys = odds / total + self._score_bias
        return np.argsort(-keys, axis=1, kind="stable")[:, : self._route.used]
