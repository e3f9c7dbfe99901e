"""One step of a deployed policy, as one JAX function. Each exported form is translated from it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import NDArray

from simple_rl.data.batches import History, Observations
from simple_rl.export.program import Program, translate
from simple_rl.policies.distributions import Noise
from simple_rl.policies.range_check import RangeCheck
from simple_rl.policies.saved import LoadedPolicy, Period, Verdict
from simple_rl.spaces import structure
from simple_rl.spaces.action_filter import ActionFilter
from simple_rl.spaces.codec import Codec, ImageCodec
from simple_rl.spaces.fields import LARGEST, Field, ImageField
from simple_rl.spaces.layouts import FRAME, VECTOR

# A state's first element, where any other value counts as `STANDING`. The latest action follows it,
# which a caller may replace by the one that was applied; then our own copy, and the policy's carry.
FRESH, UNDER_WAY, STANDING = 0.0, 1.0, 2.0

Flat = Float[Array, " size"]


class Dimension(NamedTuple):
    """Of an action, with its bounds; or of an observation, with the values that are accepted."""

    name: str
    low: float
    high: float
    rate: float = math.inf


class Description(NamedTuple):
    program: Program  # From (observation, state) to (action, next state, refused).
    observations: list[Dimension]  # A whole image is one.
    actions: list[Dimension]
    sizes: tuple[int, int, int]  # Of an observation, an action and a state.
    period: Period | None
    action_repeat: int
    verdict: Verdict | None


def describe(loaded: LoadedPolicy) -> Description:
    policy, (seeing, acting) = loaded.network, loaded.codecs
    likeliest = Noise.none(policy.layout)
    observations, actions = (sum(x.size for x in _listed(codec)) for codec in loaded.codecs)
    limits = acting.filter(np.float32)
    # The forms list an action's dimensions in the space's order, and the network in the codec's.
    order = np.concatenate([_dimensions(acting, field) for field in _listed(acting)])

    def begun(observation: Observations, before: Array) -> Any:
        return policy.begin(History.first(observation, before, policy.frames))

    shape = seeing.layout.make(lambda shape, kind: jax.ShapeDtypeStruct((1, *shape), kind))
    kept = jax.eval_shape(begun, shape, policy.layout.blank)
    ends = np.cumsum([1, actions, actions, *(leaf.size for leaf in jax.tree.leaves(kept))])

    def step(observation: Flat, state: Flat) -> tuple[Flat, Flat, Bool[Array, ""]]:
        [phase], latest, issued, memory = jnp.split(state, ends[:3])
        replaced = ~(latest == issued).all()
        fresh, under_way = phase == FRESH, phase == UNDER_WAY
        latest = latest[np.argsort(order)]
        known = ~fresh & ((latest < 0) | (latest >= 0))  # Not NaN.
        latest = limits(jnp.where(known, latest, limits.middle))
        memory = jnp.where(_finite(memory), memory, 0)

        accepted = _acceptable(seeing, loaded.range_check, observation)
        seen = _encoded(seeing, jnp.where(accepted, observation, 0))
        seen = jax.tree.map(lambda x: x[None], seen)
        before = jnp.where(fresh, policy.layout.blank, limits.standing(latest))
        stored = jnp.split(memory, ends[3:-1] - ends[2])
        carry = [
            jnp.where(under_way, old.reshape(new.shape).astype(new.dtype), new)
            for old, new in zip(stored, jax.tree.leaves(begun(seen, before)), strict=True)
        ]
        carry = jax.tree.unflatten(jax.tree.structure(kept), carry)
        told = policy.overridden(carry, limits.standing(latest)[None])
        told = jax.tree.map(lambda *x: jnp.where(under_way & replaced, *x), told, carry)
        carry, decision = policy.act(told, seen, likeliest)

        acts = accepted & _finite(decision.action).all()
        action = limits.decode(decision.action[0])
        action = jnp.where(fresh, limits(action), limits(action, latest))
        action = jnp.where(acts, action, latest)[order]
        # A held action is where the next move starts. A memory that gave no action is dropped.
        phase = jnp.where(acts | (under_way & ~accepted), UNDER_WAY, STANDING)
        following, kept_on = (
            jnp.concatenate([x.ravel().astype(jnp.float32) for x in jax.tree.leaves(each)])
            for each in (carry, told)
        )
        state = jnp.concatenate([phase[None], action, action, jnp.where(acts, following, kept_on)])
        return action, state, ~acts

    sizes = observations, actions, int(ends[-1])
    program = translate(step, observations, sizes[2])
    dimensions = (
        _observation_dimensions(seeing, loaded.range_check),
        _action_dimensions(acting, limits),
    )
    return Description(
        program, *dimensions, sizes, loaded.period, loaded.action_repeat, loaded.verdict
    )


def _listed(codec: Codec) -> list[Field]:
    """In the order of the space, and then a mask that comes beside it."""
    fields = {field.path: field for field in codec.fields}
    listed = [fields[path] for path, _ in structure.leaves(codec.space, listed=True)]
    return [*listed, *([codec.beside] if codec.beside else [])]


def _dimensions(codec: Codec, field: Field) -> NDArray[np.int64]:
    """Its places in the codec's flat array."""
    return np.array(codec.layout.parts[codec.fields.index(field)].dimensions, int)


def _names(codec: Codec, field: Field) -> list[str]:
    name = field.name.partition("/")[2] or codec.role[:-1]
    if isinstance(field, ImageField):
        return [f"{name}[{', '.join(f'0:{side}' for side in field.shape)}]"]
    return [name + (str(list(at)) if at else "") for at in np.ndindex(field.shape)]


def _observation_dimensions(codec: Codec, check: RangeCheck) -> list[Dimension]:
    dimensions: list[Dimension] = []
    for field in _listed(codec):
        ends: Any = field.low, field.high
        if isinstance(field, ImageField):
            ends = -LARGEST, LARGEST
        elif not field.discrete:
            ends = (end[_dimensions(codec, field)] for end in (check.low, check.high))
        dimensions += map(Dimension, _names(codec, field), *map(_decimals, ends))
    return dimensions


def _action_dimensions(codec: Codec, limits: ActionFilter) -> list[Dimension]:
    dimensions: list[Dimension] = []
    for field in _listed(codec):
        numbers = field.low, field.high, limits.rates[_dimensions(codec, field)]
        dimensions += map(Dimension, _names(codec, field), *map(_decimals, numbers))
    return dimensions


def _decimals(values: Any) -> list[float]:
    """As they were typed: a float32's 0.1 is 0.1."""
    return [float(str(value)) for value in np.ravel(values)]


def _parts(codec: Codec, flat: Flat) -> dict[Field, Array]:
    fields = _listed(codec)
    parts = jnp.split(flat, np.cumsum([field.size for field in fields])[:-1])
    return {field: part.reshape(field.shape) for field, part in zip(fields, parts, strict=True)}


def _finite(values: Float[Array, "*shape"]) -> Bool[Array, "*shape"]:
    return jnp.abs(values) < LARGEST


def _acceptable(codec: Codec, check: RangeCheck, flat: Flat) -> Bool[Array, ""]:
    parts, accepted, reals = _parts(codec, flat), _finite(flat).all(), []
    for field in codec.flat_fields:
        part = parts[field]
        if field.discrete:
            accepted &= (part == part.round().clip(*_floats(field.low, field.high))).all()
        else:
            reals.append(part.ravel())
    return accepted & check(jnp.concatenate(reals)).all() if reals else accepted


def _encoded(codec: Codec, flat: Flat) -> Any:
    parts, scaled = _parts(codec, flat), [jnp.zeros(0)]
    for field in codec.flat_fields:
        offset, scale = _floats(field.offset, np.where(field.scale > 0, field.scale, 1))
        scaled.append(((parts[field] - offset) / scale).ravel())
    if not isinstance(codec, ImageCodec):
        return jnp.concatenate(scaled)
    frame = codec.joined([camera.framing.frame(parts[camera]) for camera in codec.cameras])
    return {FRAME: frame, VECTOR: jnp.concatenate(scaled)} if codec.layout.mixed else frame


def _floats(*arrays: Any) -> list[NDArray[np.float32]]:
    return [np.asarray(array, np.float32) for array in arrays]
