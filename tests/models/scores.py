"""What llama-perplexity makes of a converted family's tokens."""

import subprocess

import numpy as np

from tests.models.checkpoints import DATA

SCORES = DATA / "llama_cpp_scores.npz"
SCORED = (
    *("smollm3", "gemma4", "gemma4-moe", "deepseek2-grouped"),
    *("inkling2", "inkling2-loop", "muse-glimmer"),
)
"""By llama.cpp 1.0. Those with a draft head are in `recorded.py`."""


def their_log_probabilities(tool, model, folder):
    """For the second half of the tokens, less the last."""
    spelling, size = model.file.metadata["tokenizer.ggml.tokens"], len(model.tokens)
    # It insists on two chunks of text, even to score one.
    (folder / "text").write_text("".join(spelling[token] for token in model.tokens) * 2)
    options = f"-c {size} -b {size} --chunks 1 -t 1 -ctk f32 -ctv f32 -fa off --no-warmup -fit off"
    files = ["-m", model.path, "-f", folder / "text", "--save-all-logits", folder / "logits"]
    done = subprocess.run([tool, *files, *options.split()], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    saved = (folder / "logits").read_bytes()
    assert np.frombuffer(saved, "<i4", size, offset=20).tolist() == model.tokens
    row = np.dtype([("step", "<f4"), ("least", "<f4"), ("steps", "<u2", len(spelling))])
    rows = np.frombuffer(saved, row, offset=20 + 4 * size)
    return rows["least"][:, None] + rows["step"][:, None] * rows["steps"]
