"""Loading a training corpus, and its validation split."""

import numpy as np
import pytest

from minigpt.api.corpus import Corpus
from minigpt.data.tokenizer import learn_bpe
from minigpt.errors import UsageError
from minigpt.recipe import Recipe
from minigpt.storage import model_files

from support.text_samples import SAMPLE


def load_corpus(path, **options):
    return Corpus.load(Recipe(**{"batch": 1, "seq": 8, "text": str(path)} | options))


@pytest.mark.parametrize("kind", ["char", "bpe"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_tokens_are_independent_of_encoding_and_line_endings(kind, line_end, encoding, tmp_path):
    (plain := tmp_path / "plain").write_bytes(SAMPLE.encode())
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    (saved := tmp_path / "saved").write_bytes((mark + SAMPLE.replace("\n", line_end)).encode(encoding))
    expected, result = (load_corpus(path, tokenizer=kind) for path in (plain, saved))
    assert result.tokenizer.decode([*result.training, *result.validation]) == SAMPLE
    np.testing.assert_array_equal(result.training, expected.training)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"short", "a context of 8 needs 9"),
        (b"just right", "too short to validate on"),
        ("no mark".encode("utf-16-le"), "--encoding"),
    ],
)
def test_empty_short_or_binary_text_is_rejected(content, expected_message, tmp_path):
    (file := tmp_path / "text").write_bytes(content)
    with pytest.raises(UsageError, match=expected_message):
        load_corpus(file)


def test_default_corpus_is_english():
    corpus = Corpus.load(Recipe(batch=1, seq=8))
    assert len(corpus.training) > 300_000
    assert " the " in corpus.tokenizer.decode(corpus.training[:2000].tolist())


def test_gpt2_tokenizer_ignores_local_checkpoint_named_gpt2(checkpoint_directory, text_file, monkeypatch):
    monkeypatch.chdir(checkpoint_directory.parent)
    checkpoint_directory.rename("gpt2")
    learn_bpe("", 256).save(model_files.TOKENIZER)
    monkeypatch.setattr(model_files, "download_snapshot", lambda *_: checkpoint_directory.parent)
    assert load_corpus(text_file, tokenizer="gpt2").tokenizer.get_vocab_size() == 256


def test_batches_exclude_validation_split(tmp_path):
    (file := tmp_path / "text").write_text("abcdefghijklmnopqrst")
    corpus = load_corpus(file, validation=0.25)
    assert corpus.validation.tolist() == [15, 16, 17, 18, 19]
    ids, targets = corpus.sample_batch(np.random.default_rng(0), 200, 8)
    np.testing.assert_array_equal(targets, ids + 1)
    assert (ids.min(), targets.max()) == (0, 14)
