"""Print results to standard output, as tables or JSON."""

import json
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from simgnn.evaluation.tables import format_tables
from simgnn.printable import escape_unprintable

_console = Console(markup=False, highlight=False, emoji=False)  # print names from files literally


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


def print_summary(summary: dict[str, Any]) -> None:
    def format_range(low: int, high: int) -> str:
        return str(low) if low == high else f"{low} to {high}"

    rows = {summary["kind"]: f"{summary['dim']}D, {summary['dt']:g} between frames"}
    for name, split in summary.get("splits", {}).items():
        noun = "trajectory" if split["trajectories"] == 1 else "trajectories"
        frame_range, node_range = format_range(*split["frames"]), format_range(*split["nodes"])
        rows[name] = f"{split['trajectories']} {noun}, {frame_range} frames, {node_range} nodes"
    if "weights" in summary:
        model = summary["settings"]["model"]
        block_text = f"{model['blocks']} {model['processor']} blocks of width {model['width']}"
        rows["model"] = f"{block_text}, {summary['weights']:,} weights"
    if "inferred" not in summary:
        rows |= {
            kind: ", ".join(summary[kind]) for kind in ("fields", "parameters") if summary[kind]
        }
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold")
    for row in (rows | summary["findings"]).items():
        table.add_row(*map(escape_unprintable, row))
    for note in summary.get("notes", []):
        table.add_row("note", escape_unprintable(note))
    _console.print(table)


def print_scores(scores: dict[str, Any]) -> None:
    for index, ((title, *columns), *rows) in enumerate(format_tables(scores)):
        value_columns = (Column(name, justify="right") for name in columns)
        table = Table(Column(title, overflow="fold"), *value_columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        _console.print(*[""] * bool(index), table)


def print_fit_result(summary: dict[str, Any]) -> None:
    import numpy as np

    for name, values in [*summary["parameters"].items(), ("velocity", summary["velocity"])]:
        if values is not None:
            _console.print(
                f"{name} = {np.array2string(np.array(values), precision=4, threshold=12)}"
            )
    change = f"{summary['first_mismatch']:.3g} to {summary['mismatch']:.3g}"
    _console.print(f"The mismatch decreased from {change} in {summary['rollouts']} rollouts.")
