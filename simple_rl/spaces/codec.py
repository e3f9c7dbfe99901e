"""Between an env's own values and the flat arrays that models and policies work on."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces as gym_spaces
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError, suggestion
from simple_rl.spaces import structure
from simple_rl.spaces.action_filter import ActionFilter
from simple_rl.spaces.fields import LARGEST, Field, ImageField, MaskField, bounds
from simple_rl.spaces.images import FrameShape, Images, cameras
from simple_rl.spaces.layouts import FRAME, VECTOR, Layout, Layouts, Part, frame_of, vector_of
from simple_rl.spaces.structure import MASK
from simple_rl.storage.archive import Arrays

# Of the two layouts. The spaces do not say them.
MARKS = (
    ("given", "setpoints", "limits", "moving_limits", "tracks", "weights", "ahead"),
    ("rates", "mask"),
)
MAX_FEATURES = 50_000


class Codec:
    """Actions are scaled to [-1, 1]. Observations keep their units."""

    images: Images | None = None
    cameras: tuple[ImageField, ...] = ()

    def __init__(
        self, space: structure.Space, role: Literal["observations", "actions"], mask: int = 0
    ) -> None:
        self.space, self.role, self.beside = space, role, MaskField(mask) if mask else None
        pictured = [camera.path for camera in self.cameras]
        leaves = [(path, leaf) for path, leaf in structure.leaves(space) if path not in pictured]
        features = sum(_features(leaf) for _, leaf in leaves)
        if (
            not (features or self.images)
            or features > MAX_FEATURES
            or len(leaves) > structure.MAX_FIELDS
        ):
            raise UsageError(
                f"the {role} have {features:,} numbers and classes in {len(leaves):,} parts; "
                f"the limits are 1 to {MAX_FEATURES:,} in at most {structure.MAX_FIELDS:,} parts"
            )
        fields = [Field(role, path, leaf) for path, leaf in leaves]
        fields += [self.beside] if self.beside else []
        self.flat_fields = sorted(fields, key=lambda field: field.discrete)
        self.fields: list[Field] = [*self.flat_fields, *self.cameras]
        if len({field.name for field in self.fields}) < len(self.fields):
            raise UsageError(f"two parts of the {role} have the same name; avoid '/' in Dict keys")
        ends = np.cumsum([field.size for field in self.flat_fields])
        self._places = {
            field.path: (field, slice(end - field.size, end))
            for field, end in zip(self.flat_fields, ends, strict=True)
        }
        parts = tuple(Part(x.name, range(at.start, at.stop)) for x, at in self._places.values())
        self.layout = Layout(*_dimensions(self.flat_fields, scaled=role == "actions"), parts=parts)

    def split(self, value: Any, leading: tuple[int, ...] = (), mask: Any = None) -> Arrays:
        """Checked copies of a value's fields, by name."""
        arrays = {}
        for field in self.fields:
            part, path = (mask, ()) if field is self.beside else (value, field.path)
            try:
                for key in path:
                    part = part[key]
            except (KeyError, IndexError, TypeError):
                raise ValueError(f"{field.name} is missing") from None
            arrays[field.name] = field.check(part, leading)
        return arrays

    def clipped(self, action: Any) -> Arrays:
        """As `split`, for an action from elsewhere, which may be a bare number or out of bounds."""
        fields = {field.path: field for field in self.fields}

        def clip(path: structure.Path) -> Any:
            field = fields[path]
            part = np.reshape(functools.reduce(operator.getitem, path, action), field.shape)
            usable = not field.discrete and np.isfinite(part).all()
            return part.clip(field.low, field.high) if usable else part

        with suppress(LookupError, TypeError, ValueError):  # `split` says what is wrong with it.
            action = structure.assemble(self.space, clip)
        return self.split(action)

    def encode(self, arrays: Arrays) -> Any:
        """Fields of [steps, ...] to [steps, size]."""
        flat = [field.encode(arrays[field.name]) for field in self.flat_fields]
        steps = len(arrays[self.fields[0].name])
        return np.concatenate([np.zeros((steps, 0), np.float32), *flat], axis=1)

    def encode_one(self, arrays: Arrays) -> Any:
        value = self.encode({name: array[None] for name, array in arrays.items()})
        return {name: x[0] for name, x in value.items()} if isinstance(value, dict) else value[0]

    def decode(self, flat: Any) -> Any:
        """[size] to a member of the space."""
        return structure.assemble(self.space, lambda path: self._part(flat, path, "decode"))

    def trace(self, flat: Any) -> Any:
        """[size] to the env's own nesting and units, inside a compiled function."""
        return structure.assemble(self.space, lambda path: self._part(flat, path, "trace"))

    def _part(self, flat: Any, path: structure.Path, way: Literal["decode", "trace"]) -> Any:
        field, at = self._places[path]
        return getattr(field, way)(flat[at])

    def member(self, arrays: Arrays) -> Any:
        """The inverse of `split`, for one value."""
        parts = {field.path: field.member(arrays[field.name].copy()) for field in self.fields}
        return structure.assemble(self.space, parts.__getitem__)

    def filter(self, dtype: Any = np.float64) -> ActionFilter:
        """For actions that are flat, but in the env's own units."""
        return ActionFilter.in_env_units(self.fields, self.layout.rates, dtype)

    def flatten(self, arrays: Arrays) -> NDArray[np.float64]:
        """One value's fields end to end, in their own units."""
        return np.concatenate([arrays[x.name].ravel() for x in self.fields], dtype=float)

    def unflatten(self, flat: NDArray[Any]) -> Arrays:
        return {
            x.name: flat[at].reshape(x.shape).astype(x.dtype) for x, at in self._places.values()
        }

    def dimensions(self, keys: Iterable[str | int]) -> tuple[int, ...]:
        """Of the flat array: for keys of a Dict, with '/' between levels, or positions in a Box."""
        flat_box = isinstance(self.space, gym_spaces.Box) and not self.layout.frame
        size = self.fields[0].size
        found: set[int] = set()
        for key in keys:
            named = {
                x.name.partition("/")[2]: x.dimensions for x in self.layout.parts if x.dimensions
            }
            chosen = [n for x, at in named.items() for n in at if f"{x}/".startswith(f"{key}/")]
            chosen = list(named.get(str(key), chosen))
            if flat_box and isinstance(key, int) and -size <= key < size:
                chosen = [key % size]
            if not chosen or key == "":
                there = (
                    f"positions 0 to {size - 1}" if flat_box else [*filter(None, named)] or "none"
                )
                raise UsageError(
                    f"the {self.role[:-1]} has no part {key!r} of numbers; it has {there}"
                    + suggestion(str(key), named)
                )
            found.update(chosen)
        return tuple(sorted(found))

    def track(self, targets: dict[str | int, str | int | float]) -> None:
        """Marks which readings follow which setpoints. A float is a constant one."""
        tracks: list[tuple[int, int | None, float]] = []
        for key, target in targets.items():
            readings = self.dimensions([key])
            setpoints = () if isinstance(target, float) else self.dimensions([target])
            if max(readings + setpoints) >= self.layout.reals or {*readings} & {*setpoints}:
                raise UsageError(f"Env.track: {key!r} and {target!r} must be two parts of a Box")
            if isinstance(target, float):
                tracks += [(reading, None, target) for reading in readings]
            elif len(readings) == len(setpoints):
                tracks += [(x, y, 0.0) for x, y in zip(readings, setpoints, strict=True)]
            else:
                raise UsageError(f"Env.track: {key!r} and {target!r} differ in size")
        followed = {setpoint for _, setpoint, _ in tracks if setpoint is not None}
        self.layout = dataclasses.replace(
            self.layout,
            given=tuple(sorted({*self.layout.given, *followed})),
            setpoints=tuple(sorted(followed)),
            tracks=tuple(tracks),
        )

    def offsets(self) -> NDArray[np.float64]:
        """Added to a flat observation, they turn the index of a class into its value."""
        return np.concatenate([np.ravel(field.offset) for field in self.flat_fields])

    def labels(self) -> list[str]:
        """A name for each dimension of the flat array."""
        return [
            field.name + (str(list(index)) if index else "")
            for field in self.flat_fields
            for index in np.ndindex(field.shape)
        ]


class ImageCodec(Codec):
    """The images become one frame, in which each has channels of its own, padded to the largest.

    If there are other parts too, a value is a dict of that frame and of their flat array.
    """

    def __init__(self, space: structure.Space, images: Images, mask: int = 0) -> None:
        self.images = images
        self.cameras = tuple(ImageField(*each, images) for each in cameras(space))
        super().__init__(space, "observations", mask)
        shapes = [camera.framing.shape for camera in self.cameras]
        heights, widths, channels, levels = zip(*shapes, strict=True)
        self.frame = FrameShape(max(heights), max(widths), sum(channels), max(levels))
        parts = (Part(camera.name, frame=camera.framing.shape) for camera in self.cameras)
        self.layout = dataclasses.replace(
            self.layout, frame=self.frame, parts=(*self.layout.parts, *parts)
        )

    def encode(self, arrays: Arrays) -> Any:
        frame = self.joined([arrays[camera.name] for camera in self.cameras])
        return {FRAME: frame, VECTOR: super().encode(arrays)} if self.layout.mixed else frame

    def joined(self, frames: list[Any]) -> Any:
        """The cameras' frames as one. For NumPy and JAX alike."""
        if len(frames) == 1:
            return frames[0]
        xp, padded = frames[0].__array_namespace__(), []
        for camera, frame in zip(self.cameras, frames, strict=True):
            lack = np.subtract(self.frame[:2], frame.shape[-3:-1])
            edges = [*[(0, 0)] * (frame.ndim - 3), (0, lack[0]), (0, lack[1]), (0, 0)]
            padded.append(xp.pad(frame * self._gain(camera), edges))
        return xp.concatenate(padded, axis=-1)

    def parted(self, frame: Any) -> list[Any]:
        """The inverse of `joined`."""
        frames, first = [], 0
        for camera in self.cameras:
            (height, width, channels, _), gain = camera.framing.shape, self._gain(camera)
            own = frame[..., :height, :width, first : first + channels]
            frames.append(own if gain == 1 else (own > gain / 2).astype(own.dtype))
            first += channels
        return frames

    def _gain(self, camera: ImageField) -> int:
        """Beside shades, a pixel that is on is white."""
        return (self.frame.levels - 1) // (camera.framing.shape.levels - 1)

    def _part(self, flat: Any, path: structure.Path, way: Literal["decode", "trace"]) -> Any:
        for camera, frame in zip(self.cameras, self.parted(frame_of(flat)), strict=True):
            if camera.path == path:
                return getattr(camera, way)(frame)
        return super()._part(vector_of(flat), path, way)


class Codecs(NamedTuple):
    observation: Codec
    action: Codec

    @classmethod
    def of(
        cls,
        observations: structure.Space,
        actions: structure.Space,
        images: Images | None = None,
        given: Iterable[str | int] = (),
        mask_beside: bool = False,
    ) -> "Codecs":
        acting = Codec(actions, "actions")
        marks = sum(acting.layout.classes) * mask_beside
        codec = (
            ImageCodec(observations, images, marks)
            if images
            else Codec(observations, "observations", marks)
        )
        codec.layout = dataclasses.replace(codec.layout, given=codec.dimensions(given))
        mask = next(
            (x.dimensions for x in codec.layout.parts if x.name == f"observations/{MASK}"), ()
        )
        if len(mask) == sum(acting.layout.classes):
            acting.layout = dataclasses.replace(acting.layout, mask=tuple(mask))
        return cls(codec, acting)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Codecs":
        images = Images(**record["images"]) if "images" in record else None
        observations, actions = (structure.from_json(record[role]) for role in cls._fields)
        codecs = cls.of(observations, actions, images, (), record.get("mask_beside", False))
        for codec, names in zip(codecs, MARKS, strict=True):
            marks: Any = {name: _frozen(record.get(name, [])) for name in names}
            codec.layout = dataclasses.replace(codec.layout, **marks)
        return codecs

    def to_json(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            role: structure.to_json(codec.space) for role, codec in self._asdict().items()
        }
        for layout, names in zip(self.layouts, MARKS, strict=True):
            record |= {name: marks for name in names if (marks := getattr(layout, name))}
        images = self.observation.images
        record |= {"mask_beside": True} if self.observation.beside else {}
        return record | ({"images": dataclasses.asdict(images)} if images else {})

    @property
    def layouts(self) -> Layouts:
        return Layouts(self.observation.layout, self.action.layout)

    def check_same(self, other: "Codecs", whose: str) -> None:
        """The bounds of vector observations may differ, as where they come from an env's data."""
        for role, ours, theirs in zip(self._fields, self, other, strict=True):
            more = ["type", "dtype", *["low", "high"] * (role == "action" or bool(ours.images))]
            if structure.outline(ours.space, *more) != structure.outline(theirs.space, *more):
                raise UsageError(
                    f"the env's {role} space is {ours.space}, but that of {whose} is {theirs.space}"
                )
        frames = [
            [x.frame for x in each.observation.layout.parts if x.frame] for each in (self, other)
        ]
        if frames[0] != frames[1]:
            here, there = (" and ".join(map(str, x)) or "vectors" for x in frames)
            raise UsageError(f"the observations are read as {here}, but by {whose} as {there}")


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _features(space: structure.Space) -> int:
    if isinstance(space, gym_spaces.Box) and space.dtype != bool:
        return math.prod(space.shape)
    low, high = bounds(space)
    return int((high - low + 1).sum())


def _dimensions(
    fields: list[Field], scaled: bool
) -> tuple[tuple[float, ...], tuple[float, ...], tuple[int, ...]]:
    """The bounds of the continuous dimensions, and the classes of the discrete ones."""
    low: list[float] = []
    high: list[float] = []
    classes: list[int] = []
    for field in fields:
        if field.discrete:
            classes += np.ravel(field.high - field.low + 1).tolist()
        elif scaled:
            low += [-1.0] * field.size
            high += [1.0] * field.size
        else:
            low += [x if x > -LARGEST else -math.inf for x in field.low.ravel().tolist()]
            high += [x if x < LARGEST else math.inf for x in field.high.ravel().tolist()]
    return tuple(low), tuple(high), tuple(classes)
