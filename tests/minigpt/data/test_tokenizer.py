"""Encoding in chunks, and streaming tokens back to complete characters."""

import random

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from minigpt.data import text, tokenizer
from minigpt.errors import UsageError
from minigpt.storage import pretrained

from support.text_samples import SAMPLE

WORDS = ["the", "It's", "'ll", "1984", "é", "日本", "🙂", "...", " ", " ", "  ", "\n", "\n\n", "\t", "\xa0"]


def generate_text(seed, words=400):
    return "".join(random.Random(seed).choices(WORDS, k=words))


@pytest.fixture(scope="module")
def bpe():
    return tokenizer.learn_bpe(generate_text(0), 270)


@pytest.fixture(scope="module")
def sentencepiece():
    """Llama 2's pipeline: it prepends a space when encoding, and strips one when decoding."""
    pieces = ["▁", "a", "t", "h", "e", "▁a", "▁t", "▁th", "▁the", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("▁", "t"), ("▁t", "h"), ("▁th", "e")]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    result = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    result.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    result.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return result


@pytest.mark.parametrize("seed", range(5))
def test_chunked_encoding_equals_library_encoding(seed, bpe, sentencepiece, monkeypatch):
    monkeypatch.setattr(tokenizer, "CHUNK_LENGTH", 64)
    sample = generate_text(seed, 2000)
    for text_tokenizer in (bpe, sentencepiece, tokenizer.build_character_tokenizer(sample)):
        assert (
            tokenizer.encode(text_tokenizer, sample, text_tokenizer.get_vocab_size()).tolist()
            == text_tokenizer.encode(sample).ids
        )


def test_chunked_encoding_keeps_token_of_punctuation_and_newline(monkeypatch):
    """Llama 3's pre-tokenizer joins them."""
    monkeypatch.setattr(tokenizer, "CHUNK_LENGTH", 4)
    text_tokenizer = Tokenizer(models.BPE({"a": 0, " ": 1, ".": 2, "\n": 3, ".\n": 4}, [(".", "\n")]))
    text_tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\w+|\.\n*"), "isolated")
    assert tokenizer.encode(text_tokenizer, "aa a.\na a", 5).tolist() == [0, 0, 1, 0, 4, 0, 1, 0]


def test_chunked_encoding_without_whitespace_loses_no_character(monkeypatch):
    monkeypatch.setattr(tokenizer, "CHUNK_LENGTH", 4)
    text_tokenizer = tokenizer.learn_bpe(sample := "a" * 50, 260)
    assert text_tokenizer.decode(tokenizer.encode(text_tokenizer, sample, 260).tolist()) == sample


def test_wikitext_has_its_published_number_of_gpt2_tokens(shared_data, gpt2_directory):
    wikitext = text.read_text(shared_data / "wikitext2-test.txt")
    assert len(tokenizer.encode(pretrained.read_tokenizer(gpt2_directory), wikitext, 50257)) == 287_644


def test_unknown_character_error_names_its_line():
    with pytest.raises(UsageError, match=r"the prompt has 'é' \(U\+00E9\) in line 2"):
        tokenizer.encode(tokenizer.build_character_tokenizer("abc\n"), "ab\ncé", 4, "the prompt")


def test_token_outside_vocabulary_is_rejected(bpe):
    with pytest.raises(UsageError, match="vocabulary is only 100"):
        tokenizer.encode(bpe, SAMPLE, 100)


def test_decode_emits_character_with_its_last_byte(bpe):
    assert list(tokenizer.decode(bpe, bpe.encode("a€b").ids)) == ["a", "", "", "€", "b"]


@pytest.mark.parametrize("seed", range(20))
def test_streamed_decode_equals_library_decode(seed, bpe):
    tokens = random.Random(seed).choices(range(bpe.get_vocab_size()), k=200)
    tokens += bpe.encode(generate_text(seed, 20) + ".").ids
    assert "".join(tokenizer.decode(bpe, tokens)) == bpe.decode(tokens)


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_decode_keeps_replacement_characters(kind, bpe):
    text = "a\ufffdb\ufffd\ufffd"
    text_tokenizer = bpe if kind == "bpe" else tokenizer.build_character_tokenizer(text)
    ids = text_tokenizer.encode(text).ids
    chunks = list(tokenizer.decode(text_tokenizer, ids))
    assert ("".join(chunks), len(chunks)) == (text, len(ids))


def test_decode_emits_replacement_character_for_incomplete_final_bytes(bpe):
    assert list(tokenizer.decode(bpe, bpe.encode("a€").ids[:-1])) == ["a", "", "\ufffd"]


def test_decode_keeps_space_before_first_sentencepiece_token(sentencepiece):
    assert list(tokenizer.decode(sentencepiece, sentencepiece.encode("the a").ids)) == [" the", " a"]


def test_decode_emits_replacement_character_for_invalid_byte_after_valid_bytes(sentencepiece):
    tokens = map(sentencepiece.token_to_id, ["<0x0A>", "<0xE2>", "▁a"])
    assert list(tokenizer.decode(sentencepiece, tokens)) == ["\n", "", "\ufffd a"]
