"""Between an env's own values and the flat arrays that models and policies work on."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces as gym_spaces
from numpy.typing import NDArray

from simple_rl.envs import spaces
from simple_rl.envs.images import Framing, Images, looks_like_image, only_image
from simple_rl.envs.layouts import VECTOR, Layout, Layouts, Part
from simple_rl.envs.spaces import MASK
from simple_rl.process.errors import UsageError, suggestion
from simple_rl.storage.archive import Arrays

# Of the two layouts. The spaces do not say them.
MARKS = ("given", "setpoints", "limits", "tracks"), ("rates", "mask")
MAX_FEATURES = 50_000
LARGEST = 1e30  # Leaves room to add and subtract in float32. A bound past this means "unbounded".


class Field:
    """One leaf of a space. A flat entry is `(value - offset) / scale`."""

    def __init__(self, role: str, path: spaces.Path, space: spaces.Space) -> None:
        self.path, self.space = path, space
        self.name = "/".join(map(str, (role, *path)))
        self.shape: tuple[int, ...] = space.shape or ()
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(space.dtype)
        self.whole = self.dtype.kind != "f"
        self.discrete = not isinstance(space, gym_spaces.Box) or self.dtype.kind == "b"
        self.low, self.high = _bounds(space)
        low, high = self.low.astype(np.float64), self.high.astype(np.float64)
        self.offset, self.scale = np.zeros(self.shape), np.ones(self.shape)
        if self.discrete:
            self.offset = low
        elif role == "actions":
            if not (np.abs([low, high]) < (2**53 if self.whole else LARGEST)).all():
                raise UsageError(
                    f"the action space {space} is unbounded; declare the range that the policy "
                    "may use, in the env or in a gymnasium.ActionWrapper"
                )
            # Half a unit more gives the outermost whole numbers their fair share.
            self.offset, self.scale = (low + high) / 2, (high - low + self.whole) / 2

    def check(self, value: Any, leading: tuple[int, ...] = ()) -> NDArray[Any]:
        """A copy in the space's own type. The ValueError says what does not fit."""
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{self.name} is not numeric: {value!r:.80}")
        if array.shape != (*leading, *self.shape):
            raise ValueError(
                f"{self.name} has shape {array.shape}, "
                f"but the space {self.space} needs {(*leading, *self.shape)}"
            )

        def refuse(wrong: NDArray[np.bool_], why: str) -> None:
            if wrong.any():
                row = f" in row {np.argwhere(wrong)[0, 0]}" if leading else ""
                raise ValueError(f"{self.name} holds {array[wrong][0]}{row}{why}")

        if array.dtype.kind == "f":
            refuse(
                ~(np.abs(array) < np.float64(LARGEST)),
                f"; values must be finite and below {LARGEST}",
            )
        copy = array.astype(self.dtype)
        if self.whole:
            refuse(copy != array, f", which is no {self.dtype}")
        if self.discrete or self.name.startswith("actions"):
            # Logs kept in another precision may miss a bound by a rounding error.
            slack = 0 if self.whole else 1e-6 * (self.scale + np.abs(self.offset))
            outside = (copy < self.low - slack) | (copy > self.high + slack)
            if outside.any():
                refuse(outside, f", outside {self.space}")
        return copy

    def encode(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """[steps, *shape] to [steps, size]."""
        flat = (values - self.offset) / np.where(self.scale > 0, self.scale, 1)
        return np.asarray(flat, np.float32).reshape(len(values), self.size)

    def decode(self, flat: NDArray[Any]) -> Any:
        """[size] to a member of the space."""
        value = flat.reshape(self.shape) * self.scale + self.offset
        value = np.clip(np.rint(value) if self.whole else value, self.low, self.high)
        return self.member(np.asarray(value).astype(self.dtype))

    def member(self, array: NDArray[Any]) -> Any:
        array = np.asarray(array)
        return array.item() if isinstance(self.space, gym_spaces.Discrete) else array

    def trace(self, flat: Any) -> Any:
        """As `decode`, for an array that JAX is tracing, and so in 32 bits."""
        value = flat.reshape(self.shape) * np.float32(self.scale) + np.float32(self.offset)
        return value.round().astype(np.int32) if self.whole else value


class MaskField(Field):
    """An action mask that comes beside the observation, and is kept as one more part of it."""

    def __init__(self, size: int) -> None:
        super().__init__("observations", (MASK,), gym_spaces.MultiBinary(size))

    def check(self, value: Any, leading: tuple[int, ...] = ()) -> NDArray[Any]:
        """With none, all is allowed."""
        if value is None:
            return np.ones((*leading, self.size), self.dtype)
        return super().check(value if leading else flat_mask(value), leading)


def flat_mask(value: Any) -> NDArray[Any]:
    """One for each discrete entry, as Gymnasium has them, is joined into one."""
    parts = value if isinstance(value, list | tuple) and len(value) else [value]
    return np.concatenate([np.ravel(part) for part in parts])


class Codec:
    """Actions are scaled to [-1, 1]. Observations keep their units."""

    images: Images | None = None
    beside: MaskField | None = None
    role: str = "observations"

    def __init__(
        self, space: spaces.Space, role: Literal["observations", "actions"], mask: int = 0
    ) -> None:
        self.space, self.role, self.beside = space, role, MaskField(mask) if mask else None
        leaves = [each for each in spaces.leaves(space) if not self._is_image(each[1])]
        features = sum(_features(leaf) for _, leaf in leaves)
        if (
            not (features or self.images)
            or features > MAX_FEATURES
            or len(leaves) > spaces.MAX_FIELDS
        ):
            raise UsageError(
                f"the {role} have {features:,} numbers and classes in {len(leaves):,} parts; "
                f"the limits are 1 to {MAX_FEATURES:,} in at most {spaces.MAX_FIELDS:,} parts"
            )
        fields = [Field(role, path, leaf) for path, leaf in leaves]
        fields += [self.beside] if self.beside else []
        if len({field.name for field in fields}) < len(fields):
            raise UsageError(f"two parts of the {role} have the same name; avoid '/' in Dict keys")
        self.fields = sorted(fields, key=lambda field: field.discrete)
        ends = np.cumsum([field.size for field in self.fields])
        self._places = {
            field.path: (field, slice(end - field.size, end))
            for field, end in zip(self.fields, ends, strict=True)
        }
        parts = tuple(Part(x.name, range(at.start, at.stop)) for x, at in self._places.values())
        self.layout = Layout(*_entries(self.fields, scaled=role == "actions"), parts=parts)

    def _is_image(self, leaf: spaces.Space) -> bool:
        return self.images is not None and looks_like_image(leaf)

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

    def encode(self, arrays: Arrays) -> Any:
        """Fields of [steps, ...] to [steps, size]."""
        flat = [field.encode(arrays[field.name]) for field, _ in self._places.values()]
        steps = len(arrays[self.fields[0].name])
        return np.concatenate([np.zeros((steps, 0), np.float32), *flat], axis=1)

    def encode_one(self, arrays: Arrays) -> Any:
        value = self.encode({name: array[None] for name, array in arrays.items()})
        return {name: x[0] for name, x in value.items()} if isinstance(value, dict) else value[0]

    def decode(self, flat: Any) -> Any:
        """[size] to a member of the space."""
        return spaces.assemble(self.space, lambda path: self._part(flat, path, "decode"))

    def trace(self, flat: Any) -> Any:
        """[size] to the env's own nesting and units, inside a compiled function."""
        return spaces.assemble(self.space, lambda path: self._part(flat, path, "trace"))

    def _part(self, flat: Any, path: spaces.Path, way: Literal["decode", "trace"]) -> Any:
        field, at = self._places[path]
        return getattr(field, way)(flat[at])

    def member(self, arrays: Arrays) -> Any:
        """The inverse of `split`, for one value."""
        parts = {field.path: field.member(arrays[field.name].copy()) for field in self.fields}
        return spaces.assemble(self.space, parts.__getitem__)

    def entries(self, keys: Iterable[str | int]) -> tuple[int, ...]:
        """Of the flat array: for keys of a Dict, with '/' between levels, or positions in a Box."""
        flat_box = isinstance(self.space, gym_spaces.Box) and not self.layout.frame
        size = self.fields[0].size
        found: set[int] = set()
        for key in keys:
            named = {x.name.partition("/")[2]: x.entries for x in self.layout.parts if x.entries}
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

    def offsets(self) -> NDArray[np.float64]:
        """Added to a flat observation, they turn the index of a class into its value."""
        return np.concatenate([np.ravel(field.offset) for field in self.fields])

    def labels(self) -> list[str]:
        """A name for each entry of the flat array."""
        return [
            field.name + (str(list(index)) if index else "")
            for field in self.fields
            for index in np.ndindex(field.shape)
        ]


class ImageField(Field):
    """Its values are kept as frames, and a frame is taken wherever an image is."""

    def __init__(self, path: spaces.Path, space: gym_spaces.Box, images: Images) -> None:
        super().__init__("observations", path, space)
        self.framing = Framing(space, images)

    def check(self, value: Any, leading: tuple[int, ...] = ()) -> NDArray[Any]:
        array, shape = np.asarray(value), (*leading, *self.framing.shape[:3])
        if array.shape == shape and array.dtype == np.uint8:
            return array.copy()
        images = super().check(array, leading).reshape(-1, *self.shape)
        return np.array([self.framing.frame(image) for image in images], np.uint8).reshape(shape)

    def decode(self, flat: NDArray[Any]) -> Any:
        return self.framing.image(flat)

    def trace(self, flat: Any) -> Any:
        return flat


class ImageCodec(Codec):
    """Frames take the place of flat arrays."""

    def __init__(self, space: spaces.Space, images: Images) -> None:
        self.space, self.images = space, images
        field = ImageField(*only_image(space), images)
        self.fields, self.framing = [field], field.framing
        self._places = {field.path: (field, slice(None))}
        frame = self.framing.shape
        self.layout = Layout(frame=frame, parts=(Part(field.name, frame=frame),))

    def encode(self, arrays: Arrays) -> Any:
        return arrays[self.fields[0].name]

    def trace(self, flat: Any) -> Any:
        return flat


class MixedCodec(Codec):
    """Images with other parts: a frame for each image, and one flat array for the rest."""

    def __init__(self, space: spaces.Space, images: Images) -> None:
        self.images = images
        super().__init__(space, "observations")
        leaves: Any = [each for each in spaces.leaves(space) if self._is_image(each[1])]
        self._cameras = {path: ImageField(path, leaf, images) for path, leaf in leaves}
        self.fields = [*self.fields, *self._cameras.values()]
        frames = (Part(x.name, frame=x.framing.shape) for x in self._cameras.values())
        self.layout = dataclasses.replace(self.layout, parts=(*self.layout.parts, *frames))

    def encode(self, arrays: Arrays) -> Any:
        frames = {field.name: arrays[field.name] for field in self._cameras.values()}
        return frames | {VECTOR: super().encode(arrays)}

    def _part(self, flat: Any, path: spaces.Path, way: Literal["decode", "trace"]) -> Any:
        if camera := self._cameras.get(path):
            return getattr(camera, way)(flat[camera.name])
        return super()._part(flat[VECTOR], path, way)


class Codecs(NamedTuple):
    observation: Codec
    action: Codec

    @classmethod
    def of(
        cls,
        observations: spaces.Space,
        actions: spaces.Space,
        images: Images | None = None,
        given: Iterable[str | int] = (),
        mask_beside: bool = False,
    ) -> "Codecs":
        acting = Codec(actions, "actions")
        parts = [leaf for _, leaf in spaces.leaves(observations)]
        if images is None:
            codec = Codec(observations, "observations", sum(acting.layout.classes) * mask_beside)
        elif len(parts) > 1 and any(map(looks_like_image, parts)):
            codec = MixedCodec(observations, images)
        else:
            codec = ImageCodec(observations, images)
        codec.layout = dataclasses.replace(codec.layout, given=codec.entries(given))
        mask = next((x.entries for x in codec.layout.parts if x.name == f"observations/{MASK}"), ())
        if len(mask) == sum(acting.layout.classes):
            acting.layout = dataclasses.replace(acting.layout, mask=tuple(mask))
        return cls(codec, acting)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Codecs":
        images = Images(**record["images"]) if "images" in record else None
        observations, actions = (spaces.from_json(record[role]) for role in cls._fields)
        codecs = cls.of(observations, actions, images, (), record.get("mask_beside", False))
        for codec, names in zip(codecs, MARKS, strict=True):
            marks: Any = {name: _frozen(record.get(name, [])) for name in names}
            codec.layout = dataclasses.replace(codec.layout, **marks)
        return codecs

    def to_json(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            role: spaces.to_json(codec.space) for role, codec in self._asdict().items()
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
            if spaces.outline(ours.space, *more) != spaces.outline(theirs.space, *more):
                raise UsageError(
                    f"the env's {role} space is {ours.space}, but that of {whose} is {theirs.space}"
                )
        frames = [
            [x.frame for x in each.observation.layout.parts if x.frame] for each in (self, other)
        ]
        if frames[0] != frames[1]:
            here, there = (x[0] if x else "vectors" for x in frames)
            raise UsageError(f"the observations are read as {here}, but by {whose} as {there}")


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _bounds(space: spaces.Space) -> tuple[NDArray[Any], NDArray[Any]]:
    match space:
        case gym_spaces.Box() if space.dtype != bool:
            return space.low, space.high
        case gym_spaces.Discrete():
            return np.array(int(space.start)), np.array(int(space.start) + int(space.n) - 1)
        case gym_spaces.MultiDiscrete():
            return space.start.astype(int), space.start.astype(int) + space.nvec.astype(int) - 1
    return np.zeros(space.shape or (), int), np.ones(space.shape or (), int)


def _features(space: spaces.Space) -> int:
    if isinstance(space, gym_spaces.Box) and space.dtype != bool:
        return math.prod(space.shape)
    low, high = _bounds(space)
    return int((high - low + 1).sum())


def _entries(
    fields: list[Field], scaled: bool
) -> tuple[tuple[float, ...], tuple[float, ...], tuple[int, ...]]:
    """The bounds of the real entries, and the classes of the discrete ones."""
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
