"""The options that make a model a Llama."""

LLAMA_OPTIONS = {
    "positions": "rotary",
    "normalization": "rms",
    "activation": "swiglu",
    "kv_heads": 2,
    "mlp_dim": 96,
    "norm_eps": 0.01,  # large enough that the default would fail
    "rotary_base": 100.0,
}
