"""Records what llama.cpp 1.0 makes of the tiny checkpoints that have a draft head.

Run `python -m scripts.make_head_logits LLAMA_CPP [NAME ...]` by hand from the repository's root,
with torch and transformers installed. LLAMA_CPP is its source, with libllama in build/bin.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.models.recorded import (
    FAMILIES,
    FORMS,
    GREEDY,
    GUESSES,
    RECORDED,
    STARTS,
    blanked,
    digest,
)
from tests.models.seeded import LOGITS, recipes, write_checkpoint

# The converter knows tokenizers by their hashes, and GLM's by its control tokens too. It reads
# the configuration through transformers, which has a newer word for Qwen4's attention layers.
CONVERT = """
import json, convert_hf_to_gguf
from conversion import base, glm
base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "llama-bpe"
glm.Glm4MoeModel.set_vocab = glm.Glm4MoeLiteModel.set_vocab = base.TextModel._set_vocab_gpt2
load = base.ModelBase.load_hparams
renamed = lambda config: json.loads(json.dumps(config).replace("indexed_att", "full_att"))
base.ModelBase.load_hparams = staticmethod(lambda *given, **more: renamed(load(*given, **more)))
convert_hf_to_gguf.main()
"""


def build(llama_cpp, program):
    source, libraries = Path(__file__).with_name("head_logits.cpp"), llama_cpp / "build/bin"
    includes = (f"-I{llama_cpp / folder}" for folder in ("include", "ggml/include"))
    link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    subprocess.run(["g++", source, *includes, *link, "-o", program], check=True)
    return program


def complete_tokenizer(path):
    """Adds the fields that only the `tokenizers` library needs."""
    tokenizer = json.loads(path.read_text()) | {"post_processor": None}
    for token in tokenizer["added_tokens"]:
        token |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer["pre_tokenizer"]["pretokenizers"][-1]["trim_offsets"] = True
    path.write_text(json.dumps(tokenizer))


def convert(llama_cpp, folder, path, flags):
    arguments = [folder, "--outfile", path, "--outtype", "f32", *flags]
    subprocess.run([sys.executable, "-c", CONVERT, *arguments], cwd=llama_cpp, check=True)
    return path


def logits(program, path, tokens, guesses=0):
    """The model's, and the head's as [start - 1, guess, token]."""
    command = [program, path, *map(str, [guesses, *tokens])]
    values = np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, "f4")
    rows = values.reshape(len(tokens) + guesses * (len(tokens) - guesses), -1)
    return rows[: len(tokens)], np.split(rows[len(tokens) :], len(tokens) - guesses)


def record(llama_cpp, program, name, scratch):
    folder = write_checkpoint(scratch / name, recipes()[name])
    complete_tokenizer(folder / "tokenizer.json")
    results = {}
    for form, flags in FORMS.items():
        path = convert(llama_cpp, folder, scratch / f"{name}-{form}.gguf", flags)
        results |= {form: blanked(path), f"{form}.digest": digest(path)}
    path, tokens = scratch / f"{name}-whole.gguf", np.load(LOGITS)[f"{name}.tokens"].tolist()
    results["logits"], head = logits(program, path, tokens, GUESSES)
    results["head"] = np.array([head[start - 1] for start in STARTS])
    for _ in range(GREEDY):
        tokens.append(logits(program, path, tokens)[0][-1].argmax())
    results["greedy"] = np.array(tokens[-GREEDY:])
    return {f"{name}.{key}": value for key, value in results.items()}


def main():
    llama_cpp, results = Path(sys.argv[1]).resolve(), dict(np.load(RECORDED))
    with tempfile.TemporaryDirectory() as scratch:
        program = build(llama_cpp, Path(scratch) / "head_logits")
        for name in sys.argv[2:] or FAMILIES:
            results |= record(llama_cpp, program, name, Path(scratch))
    np.savez_compressed(RECORDED, **results)


if __name__ == "__main__":
    main()
