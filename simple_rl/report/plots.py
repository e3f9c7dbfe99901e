"""What the figures share."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

REAL, DREAMED, BASELINE = "#222222", "#d55e00", "#888888"
MAX_PANELS = 24
GROUPS = ["#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#d55e00", "#666666"]


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The viewer's fonts draw SVG text.
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {
                "text.parse_math": False,  # A name with dollar signs is no formula.
                "svg.fonttype": "none",
                "font.size": 9,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "legend.frameon": False,
                "figure.constrained_layout.use": True,
            }
        )
        yield


def free_run(axis: Axes, x: Any, *curves: Any, label: str = "logged") -> None:
    """The real values, and then perhaps a forecast's mean and the margin of its band."""
    axis.plot(x, curves[0], color=REAL, linewidth=0.8, label=label)
    if curves[1:]:
        axis.plot(x, curves[1], color=DREAMED, linewidth=1.1, label="model, running free")
    if curves[2:]:
        band: Any = {"color": DREAMED, "alpha": 0.2, "linewidth": 0, "label": "its 90% band"}
        axis.fill_between(x, curves[1] - curves[2], curves[1] + curves[2], **band)


def rendered(figure: Figure, format: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=format, dpi=110)
    return content.getvalue()
