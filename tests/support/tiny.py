"""Tiny Llama GGUF files with random weights."""

from pathlib import Path

from ntransformer.formats.llama_shape import Llama3Scaling, Shape
from ntransformer.formats.quant import Q8_0
from ntransformer.formats.random_model import random_model, write_random
from ntransformer.formats.synth_vocabulary import CHATML


def write_tiny(
    path,
    *,
    type=Q8_0,
    layers=2,
    width=256,
    ffn=512,
    heads=4,
    kv_heads=2,
    head_size=None,
    vocabulary=300,
    context=256,
    tied=False,
    rope_factors=False,
    seed=0,
    alignment=32,
    dialect=CHATML,
    metadata=None,
):
    """Writes the model, replacing any file at `path`, and returns the path.

    `type` is a QuantType or a function from a matrix's name to one; vectors are always F32.
    `metadata` sets keys, or with None removes them. Token n is byte n below 256; merges follow, and
    <|endoftext|>, <|im_start|> and <|im_end|> (the end token) are last. No BOS is added. Logits
    have a spread of about 2, and control tokens are never the likeliest.
    """
    shape = Shape(
        layers=layers,
        width=width,
        ffn=ffn,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size or width // heads,
        vocabulary=vocabulary,
        context=context,
        tied=tied,
        # A short original context makes the factors matter within a few tokens.
        rope_scaling=Llama3Scaling(original_context=64) if rope_factors else None,
    )
    extra = {"general.name": "Tiny (random weights)", "general.alignment": alignment}
    type_of = type if callable(type) else lambda name: type
    model = random_model(shape, dialect, type_of, extra | (metadata or {}))
    write_random(model, Path(path), seed=seed, overwrite=True)
    return Path(path)
