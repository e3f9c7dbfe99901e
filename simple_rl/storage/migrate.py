"""Brings what earlier releases stored up to the current format, in memory, as it is read.

No other module knows of older formats. To rename a setting or a stored attribute, or to add a
setting whose default differs from what older runs did, raise `VERSION` and add a step here.
"""

import re
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

VERSION = 4

Record = dict[str, Any]
Weights = dict[str, NDArray[Any]]

# What each setting is called from version 4 on, or None if it is gone.
SETTINGS = {
    "AWR.trace_decay": "gae_lambda",
    "ConvolutionalPolicy.towers": "torsos",
    "Ensemble.calm": None,
    "MLPPolicy.towers": "torsos",
    "PPO.trace_decay": "gae_lambda",
    "Recurrent.judges": "held_out_members",
    "SAC.daring": "rollout_epsilon",
    "SAC.final_rate": None,
    "SquashedPolicy.straying": "epsilon",
    "TransformerPolicy.towers": "torsos",
}
# The same for the names of arrays. Each has enough context to spare a user's own attributes.
ARRAYS = {
    r"^best/(?=weights/|error$|misses$)": "model/best/",
    r"\beyes/(?=backdrop/|convolutions/|dense/|focus/)": "encoder/",
    r"\bbackdrop/(?=median$|contrast$)": "background/",
    r"\bfocus/finder/": "attention/detector/",
    r"\bfocus/teller/": "attention/inverse_model/",
    r"\bfocus/(?=salience/|places$)": "attention/",
    r"^agent/memory/lead/": "agent/memory/actor_offset/",
    r"^agent/memory/beliefs$": "agent/memory/continuation",
    r"\bfit/poverty$": "fit/generalization_gap",
    r"\bfit/belief$": "fit/blend_weight",
    r"\bfit/widening$": "fit/calibration_scale",
    r"\bdisturbance/lasting$": "disturbance/persistence",
    r"\bdisturbance/believed$": "disturbance/gain",
    r"\bcore/driving/": "core/input_layer/",
    r"\bcore/bending/": "core/output_layer/",
    r"(?<=\d)/news/(?=weight$|bias$)": "/conditioning/",
    r"\bsensors/telling/": "sensors/conditioning/",
    r"\bwidening/(?=weight$|bias$)": "expansion/",
}


def config(text: str, version: int) -> str:
    """Of a run's `config.gin`, or of the copy in its `run.json`."""
    if version < 3:  # This default would not keep within the budget of real steps.
        text = re.sub(r"(?m)^Eval\.episodes = 10$", "Eval.episodes = None", text)
    if version < 4:  # A default that is gone, and two new settings.
        text = re.sub(r"(?m)^Log\.encoding = 'utf-8'$", "Log.encoding = None", text)
        text = re.sub(r"(?m)^SimPLe\.(noise_hold = .*)$", r"SimPLe.class_\1\n\g<0>", text)
        text = re.sub(r"(?m)^SAC\.width = .*$", r"SAC.target_rate = 0.04\n\g<0>", text)
    for old, new in SETTINGS.items() if version < 4 else ():
        line = rf"\1{old.partition('.')[0]}.{new}\2" if new else ""
        text = re.sub(rf"(?m)^([\w/]*/|){re.escape(old)}( *=.*)$", line, text)
    return text


def manifest(record: Record, version: int) -> Record:
    if version < 3:  # It knew a log's files by their sizes, which begin their fingerprints.
        sizes = (record.get("log") or {}).pop("sizes", None)
        record["inputs"] = {"data": {path: f"{x}:" for path, x in sizes.items()}} if sizes else {}
    if version < 4 and record.get("log"):
        parts = {role: record["spaces"][role[:-1]]["parts"] for role in ("observations", "actions")}
        columns = {role: [name for name, _ in each] for role, each in parts.items()}
        record["log"] |= columns | {"with_env": False, "valid": [], "ahead": {}}
        record["log"]["feedthrough"] = False
    return {"log": None} | record | {"config": config(record["config"], version)}


def archive(kind: str, arrays: Weights, notes: Record, version: int) -> tuple[Weights, Record]:
    if version >= 4 or kind not in ("checkpoint", "policy"):
        return arrays, notes
    arrays = {_renamed(name): array for name, array in arrays.items()}
    if kind == "policy":
        return arrays, _policy(arrays, notes)
    return _with_video_trunk(_without_old_trust(arrays)), _checkpoint(notes)


def local_steps(restarter: Record, step: int) -> dict[str, int]:
    """Of a checkpoint that does not count them. The Restarter recorded where each mode began."""
    steps: Counter[str] = Counter(restarter.get("earlier", {}))
    for mode, beginning in reversed(restarter.get("beginnings", [])):
        steps[mode] += max(step - beginning, 0)
        step = min(step, beginning)
    return dict(steps)


def _renamed(name: str) -> str:
    for old, new in ARRAYS.items():
        name = re.sub(old, new, name)
    return name


def _without_old_trust(arrays: Weights) -> Weights:
    """SAC's was another measure. The next epoch takes the present one."""
    if "agent/memory/appraised" not in arrays:
        return arrays
    old, zero = ("agent/memory/appraised", "agent/memory/trust/"), np.zeros((), np.float32)
    fresh: Weights = dict.fromkeys(["reward_scale", "trust/weight", "trust/disagreement"], zero)
    fresh |= {"trust/skills": np.zeros(2, np.float32), "trust/differentiable": np.zeros((), bool)}
    kept = {name: x for name, x in arrays.items() if not name.startswith(old)}
    return kept | {f"agent/memory/{name}": x for name, x in fresh.items()}


def _with_video_trunk(arrays: Weights) -> Weights:
    """The parts of `Video`'s encoder were the model's own, in its optimiser's state too."""
    if not {"model/weights/age/steps", "model/weights/columns"} <= arrays.keys():
        return arrays
    part = r"^(model/(?:(?!latent/)\w+/)*?)(embedding/|rows$|columns$|encoder/|background/)"
    return {
        re.sub(part, r"\1trunk/\2", name).replace("trunk/encoder/", "trunk/convolutions/"): x
        for name, x in arrays.items()
    }


def _checkpoint(notes: Record) -> Record:
    if (mode := notes.get("under_way")) and notes["totals"]:
        taken = notes["local_steps"][mode] - notes["epoch_began_at"].get(mode, 0)
        notes["totals"]["steps"] = taken
    return {"metrics_checksum": None} | notes if "metrics_size" in notes else notes


def _policy(weights: Weights, notes: Record) -> Record:
    architecture, settings = notes["architecture"], notes["settings"]
    notes["settings"] = {SETTINGS.get(f"{architecture}.{x}", x): settings[x] for x in settings}
    lacking = {"log": False, "range": _range(weights), "period": None, "verdict": None}
    return lacking | {"valid": [], "ahead": {}} | notes


def _range(weights: Weights) -> list[Any]:
    """Stands in for that of the data: three deviations about the mean, if those were measured."""
    for name, mean in weights.items():
        if re.search(r"\b(normalizer|observations)/mean$", name):
            scale = weights[name.removesuffix("mean") + "scale"]
            if mean.any() or (scale != 1).any():
                return list(np.array([mean - 3 * scale, mean + 3 * scale]).tolist())
    return [[0], [0]]
