"""A small model in the Hugging Face layout."""

import numpy as np

from minigpt.config import Config
from minigpt.weights import initial

CONFIG = Config(vocab=11, context=6, dim=8, heads=2, layers=1, bias=True)
STORED_CONFIG = {"vocab_size": 11, "n_positions": 6, "n_embd": 8, "n_head": 2, "n_layer": 1}
WEIGHTS = initial(CONFIG, np.random.default_rng(0))
