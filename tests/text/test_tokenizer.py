import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntransformer.errors import InputError, ModelError
from ntransformer.text.splitting import SPLITTINGS
from ntransformer.text.tokenizer import Tokenizer
from tests.text.vocabularies import G, byte_pairs, sentence_pieces

BPE = Tokenizer(byte_pairs(merges=["a b", "Ġ ab"]))
SPM = Tokenizer(sentence_pieces())


def pieces(metadata, text, **options):
    tokens = Tokenizer(metadata).encode(text, add_bos=False, **options)
    return [metadata[G + "tokens"][token] for token in tokens]


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_decode_undoes_encode(text):
    assert BPE.decode(BPE.encode(text)) == text
    assert SPM.decode(SPM.encode(text)) == text


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_every_splitting_keeps_the_text(pre):
    tokenizer = Tokenizer(byte_pairs(), pre=pre)
    text = "I'M 12345 éA_b\r\n\n  日本語 🦙 [x]/\t\0  "
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "aB 1234"),
        ("llama-bpe", "aB 123 4"),
        ("qwen2", "aB 1 2 3 4"),
        ("tekken", "a B 1 2 3 4"),
        ("gpt-4o", "a B 123 4"),
        ("kimi-k2", "a B 123 4"),
    ],
)
def test_families_split_differently(pre, expected):
    metadata = byte_pairs(merges=["a B", "1 2", "12 3", "123 4"], pre=pre)
    assert pieces(metadata, "aB1234") == expected.split()


@pytest.mark.parametrize("pre", [None, "default", "from-the-future"])
def test_an_unknown_pre_warns_and_names_the_override(pre, caplog):
    Tokenizer(byte_pairs(pre=pre), pre="qwen2")
    assert not caplog.records
    Tokenizer(byte_pairs(pre=pre))
    assert "--tokenizer-pre" in caplog.text


def test_an_unknown_override_lists_the_choices():
    with pytest.raises(InputError, match=r"'lama'.*llama-bpe"):
        Tokenizer(byte_pairs(), pre="lama")


def test_bos_follows_the_file_and_is_never_doubled():
    assert BPE.encode("a") == [97]
    assert BPE.encode("a", add_bos=True) == [BPE.bos, 97]
    adding = Tokenizer(byte_pairs(add_bos_token=True))
    assert adding.encode("a") == adding.encode("<s>a", special=True) == [adding.bos, 97]
    assert adding.encode("a", add_bos=False) == [97]
    assert Tokenizer(byte_pairs(bos_token_id=0xFFFFFFFF)).encode("a", add_bos=True) == [97]


def test_control_tokens_are_read_and_written_only_on_request():
    assert BPE.encode("<|im_end|>") == list(b"<|im_end|>")
    assert BPE.encode("a<|im_end|>", special=True) == [97, BPE.eos]
    assert BPE.decode([97, BPE.eos]) == "a"
    assert BPE.decode([97, BPE.eos], special=True) == "a<|im_end|>"


def test_user_defined_tokens_are_text_and_the_longest_wins():
    metadata = byte_pairs(user_defined=["<think>", "  ", "   ", "é"])
    assert pieces(metadata, "<think>a   é") == ["<think>", "a", "   ", "é"]
    tokenizer = Tokenizer(metadata)
    assert tokenizer.decode(tokenizer.encode("<think>   ")) == "<think>   "


def test_merges_never_reach_a_control_token():
    assert pieces(byte_pairs(control=["<>"], merges=["< >"]), "<>") == ["<", ">"]
    assert pieces(sentence_pieces(["▁", "<", "s", ">", "<s"]), "<s>") == ["▁", "<s", ">"]


def test_a_byte_with_no_token_is_left_out_but_still_parts_its_neighbours(caplog):
    metadata = byte_pairs(merges=["! ?"], without=b"\x04")
    assert pieces(metadata, "!\x04? !?") == ["!", "?", "Ġ", "!?"]
    assert "1 byte" in caplog.text


def test_sentencepiece_merges_by_score_then_from_the_left():
    assert pieces(sentence_pieces(["▁", "a", "b", "ab", "▁a"]), "ab") == ["▁", "ab"]
    assert pieces(sentence_pieces(["▁", "a", "b", "▁a", "ab"]), "ab") == ["▁a", "b"]
    assert pieces(sentence_pieces(["▁", "a", "b", "ab", "▁a"], scores=None), "ab") == ["▁a", "b"]


def test_sentencepiece_tokens_may_span_words():
    assert pieces(sentence_pieces(["▁", "a", "▁a", "▁a▁a"]), "a a") == ["▁a▁a"]


def test_sentencepiece_falls_back_to_bytes_or_to_unknown():
    assert pieces(sentence_pieces(), "é") == ["▁", "<0xC3>", "<0xA9>"]
    assert pieces(sentence_pieces(byte_tokens=False), "é") == ["▁", "<unk>"]


def test_sentencepiece_space_prefix():
    assert pieces(sentence_pieces(), "a</s>a", special=True) == ["▁a", "</s>", "▁a"]
    assert pieces(sentence_pieces(add_space_prefix=False), "a a") == ["a", "▁a"]
    assert SPM.decode(SPM.encode("a"), strip_space=False) == " a"


def end_texts(metadata):
    return {metadata[G + "tokens"][token] for token in Tokenizer(metadata).end_tokens}


def test_end_tokens():
    control = ["<s>", "<|eot_id|>", "<|turn|>", "<|other|>", "<|eos|>"]
    metadata = byte_pairs(control, ["<|im_end|>", "</s>"], eot_token_id=258)
    assert end_texts(metadata) == {"<|eot_id|>", "<|turn|>", "<|eos|>", "<|im_end|>"}
    assert pieces(metadata, "<|im_end|>") == list("<|im_end|>")


def test_a_harmony_channel_does_not_end_the_turn():
    metadata = byte_pairs(["<s>", "<|end|>", "<|call|>", "<|return|>"])
    assert end_texts(metadata) == {"<|call|>", "<|return|>"}


def test_token_types_are_optional():
    assert end_texts(byte_pairs(token_type=None)) == {"<|im_end|>"}
    tokenizer = Tokenizer(sentence_pieces(token_type=None))
    assert tokenizer.decode(tokenizer.encode("aé")) == "aé"


def test_a_repeated_token_keeps_both_ids():
    metadata = byte_pairs(merges=["a b", "a b", "ab c"])
    assert pieces(metadata, "ab abc") == ["ab", "Ġ", "abc"]
    assert Tokenizer(metadata).decode([256, 257]) == "abab"


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({}, "no tokenizer"),
        (byte_pairs(model="no_vocab"), "no tokenizer"),
        (byte_pairs(model="bert"), "'bert'"),
        (byte_pairs(model=np.arange(2)), "model"),
        (byte_pairs(pre=np.arange(2)), "pre"),
        (byte_pairs(tokens=None), "tokens is missing"),
        (byte_pairs(tokens=[]), "tokens is empty"),
        (byte_pairs(tokens="abc"), "tokens"),
        (byte_pairs(tokens=np.arange(261)), "tokens"),
        (byte_pairs(token_type=np.ones(3, np.int32)), "3 entries for 261"),
        (byte_pairs(token_type=np.full(261, 99)), "token_type"),
        (byte_pairs(token_type=np.full(261, 6)), "token_type"),
        (byte_pairs(token_type=["a"] * 261), "token_type"),
        (byte_pairs(bos_token_id=261), "bos_token_id is 261"),
        (byte_pairs(eos_token_id=-2), "eos_token_id"),
        (byte_pairs(eos_token_id="2"), "eos_token_id"),
        (byte_pairs(add_bos_token="yes"), "add_bos_token"),
        ({k: v for k, v in byte_pairs().items() if k != G + "merges"}, "merges is missing"),
        (byte_pairs() | {G + "merges": ["ab"]}, "merges"),
        (byte_pairs() | {G + "merges": ["a b c"]}, "merges"),
        (byte_pairs() | {G + "merges": ["a b"]}, "merges"),
        (byte_pairs() | {G + "merges": ["xx yy"]}, "merges"),
        (byte_pairs() | {G + "merges": ["<|im_start|> <|im_start|>"]}, "merges"),
        (sentence_pieces(scores=np.zeros(2)), "scores"),
        (sentence_pieces(scores=1.0), "scores"),
    ],
)
def test_bad_metadata(metadata, named):
    with pytest.raises(ModelError, match=named) as caught:
        Tokenizer(metadata).encode("ab")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("tokenizer", [BPE, SPM], ids=["bpe", "spm"])
def test_bad_input(tokenizer):
    with pytest.raises(InputError, match=r"U\+D83D"):
        tokenizer.encode("a\ud83d")
    with pytest.raises(InputError, match="bytes"):
        tokenizer.encode(b"a")
    for tokens in ([-1], [tokenizer.size], [1.0], "ab", 5):
        with pytest.raises(InputError):
            tokenizer.decode(tokens)
    assert tokenizer.decode(np.array(tokenizer.encode("ab"))) == "ab"
