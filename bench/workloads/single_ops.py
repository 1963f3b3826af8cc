"""The table of single-op workloads. Each also has a float64 reference, in `Forward.single_op`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bench.schema.case import MODEL_WORKLOADS
from minigpt.config import Config
from minigpt.scopes import scope


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    """Widths and counts are per token."""

    compute: Callable[..., Any]  # on tinygrad, from the GPT and the inputs by name
    count_flops: Callable[[Config, float], float]  # from the mean number of attended positions
    count_moved_elements: Callable[[Config], int]  # inputs and outputs
    weight_prefixes: tuple[str, ...] = ()
    weight_matrix_count: int = 0  # in units of dim × dim, for the whole step
    get_input_width: Callable[[Config], int] = lambda config: config.dim
    transform_input: Callable[[Any], Any] = lambda x: x  # from unit Gaussian noise
    activation_count: int = 16  # in units of dim, for memory planning
    has_scores: bool = False
    has_targets: bool = False  # its input is logits
    uses_blas: bool = True


def _compute_attention(model: Any, x: Any) -> Any:
    with scope("h.0.attn"):
        return model.ops.attention(x, model.config.heads)


def _compute_loss(model: Any, x: Any, targets: Any) -> Any:
    with scope("loss"):
        return model.ops.token_losses(x, targets).mean()


OP_WORKLOADS = {
    "matmul": OpSpec(
        compute=lambda model, x: model.linear("h.0.mlp.c_fc", x),
        count_flops=lambda config, _: 8 * config.dim**2,
        count_moved_elements=lambda config: 5 * config.dim,
        weight_prefixes=("h.0.mlp.c_fc.",),
        weight_matrix_count=4,
    ),
    "layernorm": OpSpec(
        compute=lambda model, x: model.layernorm("h.0.ln_1", x),
        count_flops=lambda config, _: 7 * config.dim,
        count_moved_elements=lambda config: 2 * config.dim,
        weight_prefixes=("h.0.ln_1.",),
        transform_input=lambda x: 2 * x + 1,  # an identity function would nearly pass on unit noise
        activation_count=4,
        uses_blas=False,
    ),
    "attention": OpSpec(
        compute=_compute_attention,
        count_flops=lambda config, mean_context: 4 * config.dim * mean_context,
        count_moved_elements=lambda config: 4 * config.dim,
        get_input_width=lambda config: 3 * config.dim,
        has_scores=True,
    ),
    "mlp": OpSpec(
        compute=lambda model, x: model.mlp("h.0.mlp", x, None),
        count_flops=lambda config, _: 16 * config.dim**2,
        count_moved_elements=lambda config: 2 * config.dim,
        weight_prefixes=("h.0.mlp.",),
        weight_matrix_count=8,
    ),
    "loss": OpSpec(
        compute=_compute_loss,
        count_flops=lambda config, _: 4 * config.vocab,
        count_moved_elements=lambda config: config.vocab,
        get_input_width=lambda config: config.vocab,
        activation_count=0,
        has_targets=True,
        uses_blas=False,
    ),
}
WORKLOADS = (*MODEL_WORKLOADS, *OP_WORKLOADS)
