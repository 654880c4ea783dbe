"""Records what llama.cpp 1.0 makes of the tiny checkpoints that have no draft head.

Run `python -m scripts.make_llama_cpp_scores LLAMA_PERPLEXITY` by hand from the repository's root,
with the path of that program.
"""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ntransformer.formats.convert.converter import convert
from ntransformer.formats.gguf.model_file import open_model
from tests.models.scores import SCORED, SCORES, their_log_probabilities
from tests.models.seeded import LOGITS, recipes, write_checkpoint


def score(name, scratch):
    path, tokens = scratch / f"{name}.gguf", np.load(LOGITS)[f"{name}.tokens"].tolist()
    convert(write_checkpoint(scratch / name, recipes()[name]), path, "f32")
    model = SimpleNamespace(path=path, file=open_model(path), tokens=tokens)
    return their_log_probabilities(sys.argv[1], model, scratch)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        np.savez_compressed(SCORES, **{name: score(name, Path(scratch)) for name in SCORED})


if __name__ == "__main__":
    main()
