"""Indexing and costs that are the same on every device, and the one kernel that is."""

import math

from minigpt.kernels.builder import Int, KernelBuilder, Memory, Value, maximum, minimum
from minigpt.kernels.launch import Launchable


def get_rows_and_width(x: Memory) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


def load_token_id(ids: Memory, index: Int, vocab: int) -> Value:
    """Clamped, so that a bad id can't reach outside a table."""
    return minimum(maximum(ids.load(index), 0), vocab - 1)


def get_position_row(row: Int, seq: int, table: Memory, start: Memory | None) -> Memory:
    """Return the row of `table` for the position of a row of a batch of `seq` tokens."""
    context, width = table.shape
    table.declare_access_count(read=seq * width)
    return table + minimum(row % seq + (start.load() if start else 0), context - 1) * width


def get_token_row(row: Int, ids: Memory, tokens: Memory) -> Memory:
    vocab, dim = tokens.shape
    tokens.declare_access_count(read=min(math.prod(ids.shape), vocab) * dim)
    return tokens + load_token_id(ids, row, vocab) * dim


def get_embedding_rows(
    row: Int, ids: Memory, tokens: Memory, positions: Memory, start: Memory | None
) -> tuple[Memory, Memory]:
    """The token's and the position's rows, whose sum is a row of the embedding."""
    position = get_position_row(row, ids.shape[1], positions, start)
    return get_token_row(row, ids, tokens), position


def count_embed_gradient(k: Launchable, out: Memory, d: Memory, ids: Memory | None, onto: bool) -> None:
    (entries, dim), (rows, _) = out.shape, get_rows_and_width(d)
    added_to = min(rows if ids else d.shape[1], entries) * dim
    k.flops = rows * dim
    out.declare_access_count(read=added_to, written=added_to if onto else entries * dim)


def count_cached_attention(k: Launchable, cache: Memory, qkv: Memory) -> None:
    """The cost depends on the position, which is on the device. These counts assume half the context."""
    _, batch, heads, context, head_dim = cache.shape
    new = 2 * batch * heads * qkv.shape[1] * head_dim
    k.flops = 2 * batch * qkv.shape[1] * (qkv.shape[2] - 2 * heads * head_dim) * context
    cache.declare_access_count(read=math.prod(cache.shape) // 2, written=new)


def advance(k: KernelBuilder, position: Memory) -> None:
    position.store(0, position.load() + 1)
