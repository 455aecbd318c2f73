"""A 64-bit hash of a tree's structure, in two 32-bit lanes.

People store these values. docs/trees.md defines the function, and test vectors pin it: it must not change.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Integer, UInt32, UInt64

from jaxcp.base.types import AnyArray, Numbers

LANE_VALUES = 2**32

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples are spread evenly
_LANE_BYTES = 4
_LOWEST_INT32 = -(2**31)
_LOWER_HALF = 0xFFFF
_KEYS_A_HALF = 3  # one that the lanes share, and one for each
_KEYS_A_PLACE = 2 * _KEYS_A_HALF


def topology_hash_lanes(
    var_tree: Integer[ArrayLike, "*batch nodes"], split_tree: Integer[ArrayLike, "*batch nodes"]
) -> tuple[UInt32[Array, "*batch"], UInt32[Array, "*batch"]]:
    """Hash each tree's decision rules and their places. The value depends on no dtype, device or padding.

    Args:
        var_tree: Each node's variable, in heap order. It is ignored at leaves.
        split_tree: Each node's cut point; 0 at a leaf. Values of both must fit 32 bits.

    Returns:
        The low and the high lane.
    """
    return hash_lanes(*as_trees(var_tree, split_tree))


def as_trees(var_tree: object, split_tree: object) -> tuple[Numbers, Numbers]:
    """Check a pair of heaps."""
    trees: dict[str, Numbers] = {}
    for name, given in (("split_tree", split_tree), ("var_tree", var_tree)):
        tree = given if isinstance(given, Array) else np.asarray(given)
        if tree.dtype.kind not in "iu" or tree.ndim == 0:
            raise ValueError(
                f"{name} must be integers of shape [..., nodes], got {tree.dtype}{list(tree.shape)}"
            )
        trees[name] = tree
    if trees["var_tree"].shape != trees["split_tree"].shape:
        raise ValueError(
            f"var_tree must have split_tree's shape {trees['split_tree'].shape}, got {trees['var_tree'].shape}"
        )
    is_traced = any(isinstance(tree, jax.core.Tracer) for tree in trees.values())
    for name, tree in trees.items():
        if tree.dtype.itemsize > _LANE_BYTES and not is_traced:
            used = np.asarray(tree)[np.asarray(trees["split_tree"]) != 0]
            if used.size and (used.min() < _LOWEST_INT32 or used.max() >= LANE_VALUES):
                raise ValueError(f"{name} must fit 32 bits, got values from {used.min()} to {used.max()}")
            trees[name] = tree.astype(np.uint32)
    return trees["var_tree"], trees["split_tree"]


def _scramble(x: AnyArray) -> AnyArray:
    """The finaliser of Appleby's MurmurHash3, a bijection of 32-bit words."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _terms(words: Array, half: int) -> tuple[Array, Array]:
    """Each node's term in the two lanes: a bijection of its word, keyed by its place. Zero stays zero."""
    places = np.arange(words.shape[-1], dtype=np.uint32)
    first_key = _KEYS_A_PLACE * places + _KEYS_A_HALF * half
    # Multiplying by an odd key is a bijection.
    shared, low, high = (_scramble((first_key + i) * np.uint32(_GOLDEN)) | 1 for i in (1, 2, 3))
    words = (words ^ (words >> 15)) * lax.broadcast_to_rank(shared, words.ndim)
    words ^= words >> 16
    a, b = (words * lax.broadcast_to_rank(key, words.ndim) for key in (low, high))
    return a ^ (a >> 15), b ^ (b >> 15)


def _add_lanes(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    (first_low, first_high), (second_low, second_high) = first, second
    return first_low + second_low, first_high + second_high


@jax.jit
def hash_lanes(var_tree: Array, split_tree: Array) -> tuple[Array, Array]:
    """`topology_hash_lanes` on checked arrays."""
    split = split_tree.astype(jnp.uint32)
    var = jnp.where(split != 0, var_tree.astype(jnp.uint32), 0)
    lower_halves = (var << 16) | (split & _LOWER_HALF)
    terms = _terms(lower_halves, half=0)
    has_upper_halves = not {var_tree.dtype.name, split_tree.dtype.name} <= {"uint8", "uint16"}
    if has_upper_halves:
        upper_halves = (var >> 16 << 16) | (split >> 16)
        terms = jax.tree.map(jnp.add, terms, _terms(upper_halves, half=1))
    # One reduction over both lanes reads the trees once.
    zero = np.uint32(0)
    low, high = lax.reduce(terms, (zero, zero), _add_lanes, (split.ndim - 1,))
    # Sums collide in clusters on trees built from shared parts. Mixing the lanes, reversibly, scatters those.
    low = _scramble(low + np.uint32(_GOLDEN))
    high = _scramble(high ^ low)
    return _scramble(low + high), high


def combine_lanes(hash_lo: ArrayLike, hash_hi: ArrayLike) -> UInt64[np.ndarray, "*batch"]:
    """`(hi << 32) | lo` as NumPy `uint64`, on the host. It takes scalars or arrays of one shape."""
    low, high = np.asarray(hash_lo), np.asarray(hash_hi)
    if low.shape != high.shape:
        raise ValueError(f"hash_hi must have hash_lo's shape {low.shape}, got {high.shape}")
    for name, lane in (("hash_lo", low), ("hash_hi", high)):
        if lane.dtype == np.uint32:
            continue
        if lane.dtype.kind not in "iu" or ((lane < 0) | (lane >= LANE_VALUES)).any():
            raise ValueError(f"{name} must hold integers from 0 to 2**32 - 1")
    return (high.astype(np.uint64) << np.uint64(32)) | low.astype(np.uint64)
