"""Progress on standard error: one line for each mode, and on a terminal a live bar too."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

SHOWN = (
    *("return", "baseline_return", "success_rate", "freedom", "takeover_steps", "late_steps"),
    *("loss", "held_out_loss", "dreamed_return", "entropy", "trust", "expected_gain", "cleared"),
)
FIRST_WAIT, LONGEST_WAIT = 5.0, 60.0  # Seconds between the lines that stand in for a bar.


def title(mode: str, epoch: int, n_epochs: int) -> str:
    return f"epoch {epoch + 1:>{len(str(n_epochs))}}/{n_epochs}  {mode:<11}"


@contextmanager
def bar(label: str, done: int, total: int, lines: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the steps done. Off a terminal it may print `lines`."""
    if not sys.stderr.isatty():
        yield _lines(label, total) if lines else lambda _: None
        return
    from rich import console, progress

    columns = (
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    terminal = console.Console(stderr=True)
    terminal.show_cursor = lambda show=True: False  # type: ignore[method-assign] # A kill would leave it hidden.
    with progress.Progress(*columns, console=terminal, transient=True) as live:
        task = live.add_task(label, total=total, completed=done)
        yield lambda now: live.update(task, completed=now)


def _lines(label: str, total: int) -> Callable[[int], None]:
    shown_at, wait = time.monotonic(), FIRST_WAIT

    def show(done: int) -> None:
        nonlocal shown_at, wait
        if time.monotonic() > shown_at + wait:
            print(f"{label} {done:,} of at most {total:,}", file=sys.stderr, flush=True)
            shown_at, wait = time.monotonic(), min(2 * wait, LONGEST_WAIT)

    return show


def announce(label: str, row: Mapping[str, Any]) -> None:
    values = "".join(f"  {name} {row[name]:.4g}" for name in SHOWN if name in row)
    line = f"{label} {row['seconds']:5.1f} s  real_steps {row['real_steps']}{values}"
    if row["mode"] == "eval":
        line += f"  episodes {row['episodes']}  steps {row['steps']}"
    print(line, file=sys.stderr, flush=True)
