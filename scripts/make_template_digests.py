"""Records how `transformers` renders the chats of tests/text/chats.py with each template.

pip install transformers jinja2    # in a scratch environment; PyTorch is not needed
python -m scripts.make_template_digests ../shared/data/templates
"""

import functools
import json
import sys
from pathlib import Path

import transformers
from jinja2 import TemplateError
from tokenizers import Tokenizer, models
from transformers.utils import chat_template_utils

from tests.text.chats import OneDay, outcomes

TARGET = Path(__file__).resolve().parents[1] / "tests/text/template_digests.json"


def render(source: str, messages: list[dict[str, object]], **variables: object) -> str | None:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>"
    )
    try:
        return tokenizer.apply_chat_template(
            messages, chat_template=source, tokenize=False, **variables
        )
    except TemplateError as error:
        print(f"Refused: {error}", file=sys.stderr)
        return None


def main() -> None:
    chat_template_utils.datetime = OneDay
    digests = {
        path.stem: outcomes(functools.partial(render, path.read_text(encoding="utf-8")))
        for path in sorted(Path(sys.argv[1]).glob("*.jinja"))
    }
    record = {"transformers": transformers.__version__, "digests": digests}
    TARGET.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
