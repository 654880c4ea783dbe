import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntransformer.errors import InputError
from ntransformer.text.stream import TextStream
from ntransformer.text.tokenizer import Tokenizer
from tests.text.vocabularies import byte_pairs, sentence_pieces

WORDS = ["DEF", "HI", "xxDEFGHIJyy", "ab", "aba", "bé", "éa b"]
BPE = Tokenizer(byte_pairs(user_defined=WORDS))
SPM = Tokenizer(sentence_pieces())


def pushed(stream, *texts):
    return [stream.push(token) for text in texts for token in BPE.encode(text, special=True)]


@pytest.mark.parametrize("character", ["🦙", "한"])
def test_a_character_split_over_tokens_comes_out_whole(character):
    early = [""] * (len(character.encode()) - 1)
    assert pushed(TextStream(BPE), character) == [*early, character]


def test_a_stop_that_arrives_in_parts():
    stream = TextStream(BPE, ["DEFGHIJ"])
    assert pushed(stream, "C", "DEF", "G", "HI") == ["C", "", "", ""]
    assert not stream.stopped
    assert pushed(stream, "J", "K") == ["", ""]
    assert stream.stopped
    assert stream.flush() == ""


def test_a_false_start_is_released_at_once_or_at_the_end():
    stream = TextStream(BPE, ["DEFGHIJ"])
    assert pushed(stream, "DEF", "G", "x", "DEF") == ["", "", "DEFGx", ""]
    assert stream.flush() == "DEF"
    assert not stream.stopped


def test_a_stop_inside_a_token():
    stream = TextStream(BPE, "DEFGHIJ")
    assert pushed(stream, "xxDEFGHIJyy") == ["xx"]
    assert stream.stopped


def test_a_control_token_can_be_a_stop():
    stream = TextStream(BPE, ["<|im_start|>", ""])
    assert "".join(pushed(stream, "a<s><", "<|im_start|>", "b")) == "a<"
    assert stream.stopped


@pytest.mark.parametrize(("strip_space", "expected"), [(False, " a a"), (True, "a a")])
def test_only_a_reply_drops_the_space_of_sentencepiece(strip_space, expected):
    stream = TextStream(SPM, strip_space=strip_space)
    assert "".join(map(stream.push, SPM.encode("a a"))) == expected
    assert pushed(TextStream(BPE, strip_space=strip_space), " ") == [" "]


@pytest.mark.parametrize("stop", [[1], [b"a"], 5])
def test_stops_must_be_strings(stop):
    with pytest.raises(InputError, match="stop"):
        TextStream(BPE, stop)


@given(st.sampled_from([BPE, SPM]), st.data(), st.booleans(), st.booleans())
def test_the_joined_stream_equals_the_decoded_text(tokenizer, data, strip_space, special):
    tokens = data.draw(st.lists(st.integers(0, tokenizer.size - 1)))
    stream = TextStream(tokenizer, strip_space=strip_space, special=special)
    text = "".join(map(stream.push, tokens)) + stream.flush()
    assert text == tokenizer.decode(tokens, strip_space=strip_space, special=special)


@given(
    st.lists(st.sampled_from(["a", "b", " ", "é", *WORDS[3:]])),
    st.lists(st.text("ab é", min_size=1, max_size=4), max_size=3),
)
def test_nothing_of_a_stop_leaks_and_nothing_before_it_is_lost(words, stops):
    tokens = [token for word in words for token in BPE.encode(word)]
    expected, stopped = "".join(words), False
    for count in range(len(tokens) + 1):
        seen = BPE.decode(tokens[:count])
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            expected, stopped = seen[: min(starts)], True
            break
    stream = TextStream(BPE, stops)
    assert "".join(map(stream.push, tokens)) + stream.flush() == expected
    assert stream.stopped == stopped
