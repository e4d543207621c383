import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from analysis_lib.chains.token_offsets import align

texts = st.text(alphabet="the sum\n=12é鶴亀🙂", min_size=1, max_size=30)


@pytest.fixture(scope="module")
def sentencepiece():
    """A tokenizer in Llama 2's style: a dummy space in front, and bytes for unknown characters."""
    pieces = ["<s>", "</s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    inner = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    inner.normalizer = normalizers.NFC()
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


@given(parts=st.lists(texts, min_size=1, max_size=4))
def test_any_spelling_gets_the_characters_that_hold_its_bytes(tokenizer, parts):
    text, ids = "".join(parts), [number for part in parts for number in tokenizer.encode(part)]
    character_of_byte = [index for index, character in enumerate(text) for _ in character.encode()]
    expected, position = [], 0
    for piece in tokenizer.convert_ids_to_tokens(ids):  # a byte-level piece has one character for each byte
        expected.append((character_of_byte[position], character_of_byte[position + len(piece) - 1] + 1))
        position += len(piece)
    assert align(tokenizer, ids, text) == expected


@given(text=texts, other=texts)
def test_only_the_same_text_aligns(tokenizer, text, other):
    assert (align(tokenizer, tokenizer.encode(other), text) is not None) == (text == other)


def test_special_tokens_count_only_at_the_ends(tokenizer):
    a, b, start, end = *tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.bos_token_id, tokenizer.eos_token_id
    assert align(tokenizer, [start, a, b, end, end], "ab") == [(0, 0), (0, 1), (1, 2), (2, 2), (2, 2)]
    assert align(tokenizer, [start, a, end], "<s>a") == [(0, 3), (3, 4), (4, 4)]
    assert align(tokenizer, [a, end, b], "ab") is None
    assert align(tokenizer, [end, a], "<s>a") is None
    assert align(tokenizer, [end], "a") is None


def test_sentencepiece_spaces_and_bytes(sentencepiece):
    crane = [f"<0x{byte:02X}>" for byte in "鶴".encode()]
    ids = sentencepiece.convert_tokens_to_ids(["a", "▁", "b", *crane, *crane, "▁a"])
    assert align(sentencepiece, ids, "a b鶴鶴 a") == [(0, 1), (1, 2), (2, 3), *[(3, 4)] * 3, *[(4, 5)] * 3, (5, 7)]

    spaced = sentencepiece.convert_tokens_to_ids(["▁a", "▁", "b"])
    assert align(sentencepiece, spaced, " a b") == [(1, 2), (2, 3), (3, 4)]
    assert align(sentencepiece, sentencepiece.convert_tokens_to_ids(["a", "▁", "b"]), " a b") is None


def test_a_normalising_tokenizer_accepts_its_own_ids(sentencepiece):
    text = "a e\u0301"
    ids = sentencepiece.encode(text)
    assert sentencepiece.decode(ids) != text
    assert len(align(sentencepiece, ids, text)) == len(ids)
