"""One step of a deployed policy, as one JAX function. Each exported form is translated from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import NDArray

from simple_rl.data.batches import History, Observations
from simple_rl.envs import spaces
from simple_rl.envs.codec import Codec, ImageCodec
from simple_rl.envs.fields import LARGEST, Field, ImageField
from simple_rl.envs.layouts import FRAME, VECTOR
from simple_rl.export.program import Program, translate
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.saved import LoadedPolicy

# A state's first entry. The latest action follows it, and then the policy's carry.
FRESH, UNDER_WAY, STANDING = 0.0, 1.0, 2.0

Flat = Float[Array, " size"]


class Description(NamedTuple):
    program: Program  # From (observation, state) to (action, next state, refused).
    observations: list[str]  # The name of each entry, or of a whole image.
    actions: list[str]
    sizes: tuple[int, int, int]  # Of an observation, an action and a state.


def describe(loaded: LoadedPolicy) -> Description:
    policy, (seeing, acting) = loaded.network, loaded.codecs
    likeliest = Noise.on_host(policy.layout, np.random.default_rng(0), Sampling(temperature=0))
    observations, actions = (sum(x.size for x in _listed(codec)) for codec in loaded.codecs)

    def begun(observation: Observations, before: Array) -> Any:
        return policy.begin(History.first(observation, before, policy.frames))

    shape = seeing.layout.make(lambda shape, kind: jax.ShapeDtypeStruct((1, *shape), kind))
    kept = jax.eval_shape(begun, shape, policy.layout.blank)
    ends = np.cumsum([1, actions, *(leaf.size for leaf in jax.tree.leaves(kept))])

    def step(observation: Flat, state: Flat) -> tuple[Flat, Flat, Array]:
        state = jnp.where(_finite(state), state, 0)
        phase, latest, *stored = jnp.split(state, ends[:-1])
        accepted = _acceptable(seeing, observation)
        seen = _encoded(seeing, jnp.where(accepted, observation, 0))
        seen = jax.tree.map(lambda x: x[None], seen)
        before = jnp.where(phase == STANDING, _encoded(acting, latest), policy.layout.blank)
        leaves = zip(stored, jax.tree.leaves(begun(seen, before)), strict=True)
        carry = [
            jnp.where(phase[0] == UNDER_WAY, old.reshape(new.shape).astype(new.dtype), new)
            for old, new in leaves
        ]
        carry = jax.tree.unflatten(jax.tree.structure(kept), carry)
        carry, decision = policy.act(carry, seen, likeliest)
        action = _decoded(acting, decision.action[0])
        parts = [jnp.full(1, UNDER_WAY), action, *jax.tree.leaves(carry)]
        following = jnp.concatenate([x.ravel().astype(jnp.float32) for x in parts])
        held = jnp.where(phase == FRESH, _decoded(acting, jnp.zeros(actions)), latest)
        return jnp.where(accepted, action, held), jnp.where(accepted, following, state), ~accepted

    sizes = observations, actions, int(ends[-1])
    program = translate(step, observations, sizes[2])
    return Description(program, _names(seeing), _names(acting), sizes)


def _listed(codec: Codec) -> list[Field]:
    """In the order of the space, and then a mask that comes beside it."""
    fields = {field.path: field for field in codec.fields}
    listed = [fields[path] for path, _ in spaces.leaves(codec.space, listed=True)]
    return [*listed, *([codec.beside] if codec.beside else [])]


def _names(codec: Codec) -> list[str]:
    names = []
    for field in _listed(codec):
        name = field.name.partition("/")[2] or codec.role[:-1]
        if isinstance(field, ImageField):
            names.append(f"{name}[{', '.join(f'0:{side}' for side in field.shape)}]")
        else:
            names += [name + (str(list(at)) if at else "") for at in np.ndindex(field.shape)]
    return names


def _parts(codec: Codec, flat: Flat) -> dict[Field, Array]:
    fields = _listed(codec)
    parts = jnp.split(flat, np.cumsum([field.size for field in fields])[:-1])
    return {field: part.reshape(field.shape) for field, part in zip(fields, parts, strict=True)}


def _finite(values: Array) -> Bool[Array, ""]:
    return (jnp.abs(values) < LARGEST).all()


def _acceptable(codec: Codec, flat: Flat) -> Bool[Array, ""]:
    accepted = _finite(flat)
    for field, part in _parts(codec, flat).items():
        if field.discrete:
            accepted &= (part == part.round().clip(*_floats(field.low, field.high))).all()
    return accepted


def _encoded(codec: Codec, flat: Flat) -> Any:
    parts, scaled = _parts(codec, flat), [jnp.zeros(0)]
    for field in codec.flat_fields:
        offset, scale = _floats(field.offset, np.where(field.scale > 0, field.scale, 1))
        scaled.append(((parts[field] - offset) / scale).ravel())
    if not isinstance(codec, ImageCodec):
        return jnp.concatenate(scaled)
    frame = codec.joined([camera.framing.traced(parts[camera]) for camera in codec.cameras])
    return {FRAME: frame, VECTOR: jnp.concatenate(scaled)} if codec.layout.mixed else frame


def _decoded(codec: Codec, flat: Flat) -> Flat:
    entries = dict(zip(codec.fields, codec.layout.parts, strict=True))
    values = []
    for field in _listed(codec):
        scale, offset, low, high = _floats(field.scale, field.offset, field.low, field.high)
        at = entries[field].entries
        value = flat[at.start : at.stop].reshape(field.shape) * scale + offset
        values.append((value.round() if field.whole else value).clip(low, high).ravel())
    return jnp.concatenate(values)


def _floats(*arrays: Any) -> list[NDArray[np.float32]]:
    return [np.asarray(array, np.float32) for array in arrays]
