"""A token's log-probability, as OpenAI's APIs give it."""

from ntransformer.engine.logprobs import Logprob
from ntransformer.protocol.bodies import Json
from ntransformer.text.tokenizer import Tokenizer


def scored(tokenizer: Tokenizer, score: Logprob) -> Json:
    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.piece(token, special=True)
        return {"token": token_name(data), "logprob": logprob, "bytes": list(data)}

    return entry(score.token, score.logprob) | {"top_logprobs": [entry(*b) for b in score.best]}


def token_name(data: bytes) -> str:
    """Parts of characters get names that differ, since they serve as keys."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
