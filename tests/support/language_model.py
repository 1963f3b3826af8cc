"""A small model with a character tokenizer, and its float64 reference."""

import numpy as np

import minigpt
from bench.schema.case import Case
from bench.workloads import inputs
from minigpt.config import Config
from minigpt.data import tokenizer
from minigpt.model import GPT
from minigpt.ops import for_kernels
from minigpt.reference.forward import Forward

LETTERS = "\n abcdefghi"
CONFIG = Config(vocab=len(LETTERS), context=41, dim=16, heads=2, layers=2)
WEIGHTS = inputs.load_weights(Case(config=CONFIG))
REFERENCE = Forward(CONFIG, {name: array.astype(np.float64) for name, array in WEIGHTS.items()})


def load_model(kernels, weights=WEIGHTS):
    return minigpt.LanguageModel(
        GPT.load(CONFIG, weights, for_kernels(kernels)), tokenizer.build_character_tokenizer(LETTERS)
    )


def draw_ids(count):
    return np.random.default_rng(count).integers(len(LETTERS), size=count).tolist()


def decode_ids(ids):
    return "".join(LETTERS[token] for token in ids)


def compute_reference_logits(ids):
    return REFERENCE.logits(np.array([ids]))[0]
