"""The sampling that a checkpoint recommends, under the keys that llama.cpp's converter writes."""

from pathlib import Path

import numpy as np

from ntransformer.formats.convert.checkpoint import read_json

# By their names in generation_config.json. Of two for one key, the later wins.
_KEYS = {
    "temperature": ("temp", np.float32),
    "top_k": ("top_k", np.int32),
    "top_p": ("top_p", np.float32),
    "min_p": ("min_p", np.float32),
    "repetition_penalty": ("penalty_repeat", np.float32),
    "penalty_repeat": ("penalty_repeat", np.float32),
    "penalty_last_n": ("penalty_last_n", np.int32),
}


def read_sampling(folder: Path) -> dict[str, object]:
    config = read_json(folder / "generation_config.json")
    return {
        f"general.sampling.{key}": kind(config[name])
        for name, (key, kind) in _KEYS.items()
        if type(config.get(name)) in (int, float) and abs(config[name]) < 1 << 31
    }
