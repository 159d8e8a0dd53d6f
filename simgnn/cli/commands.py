"""The commands and their options."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from simgnn.errors import InputError
from simgnn.printable import escape_unprintable

app = typer.Typer(
    help="Learn a physics simulator from trajectories, roll it out and render it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

DataArgument = Annotated[
    Path, typer.Argument(help="A native file, a TOML case, or anything that `import` reads.")
]
RunArgument = Annotated[
    Path,
    typer.Argument(
        help="A run directory, or a pretrained run: water, sand, cylinder-flow or flag."
    ),
]
OutputOption = Annotated[Path, typer.Option("--output", "-o", help="Output path.")]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. May be repeated."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
SplitOption = Annotated[str, typer.Option(help="train, valid or test.")]
SourceArgument = Annotated[Path, typer.Argument(help="A rollout or a dataset.")]
OptionalSplitOption = Annotated[str | None, typer.Option(help="Defaults to test, if present.")]
StartOption = Annotated[int | None, typer.Option(help="Index of the first frame to predict.")]
StepsOption = Annotated[int | None, typer.Option(help="Step count. May exceed the data's length.")]
DeviceOption = Annotated[
    str, typer.Option(help="cpu, cuda, cuda:1, or auto for the best available.")
]


def register_command(function: Callable[..., None]) -> Callable[..., None]:
    """Register a command that reports InputError and OSError as a message and exit status 2."""

    @functools.wraps(function)
    def run_command(*args: Any, **kwargs: Any) -> None:
        try:
            function(*args, **kwargs)
        except (InputError, OSError) as error:
            typer.echo(escape_unprintable(f"Error: {error}"), err=True)
            raise typer.Exit(2) from None

    return app.command(function.__name__.rstrip("_"))(run_command)


def _parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    from simgnn.schema import parse_assignments

    return parse_assignments(assignments or [])


def _report_output(path: Path) -> None:
    from simgnn.distributed import get_process_group

    if get_process_group().is_primary:
        typer.echo(f"Wrote {path}", err=True)


@register_command
def demo(
    output: OutputOption = Path("rollouts/water.mp4"),
    minutes: Annotated[float, typer.Option(help="Training time in minutes.")] = 2.0,
) -> None:
    """Simulate water, train on it, and render the rollout next to the ground truth."""
    from simgnn import api

    api.demo(output, minutes)
    _report_output(output)


@register_command
def compile_() -> None:
    """Precompile the kernels, so that compilation does not use the first run's time budget."""
    from simgnn import api

    typer.echo("Compiling kernels for this CPU. The first compilation takes a minute.", err=True)
    api.compile_kernels()


@register_command
def generate(
    scene: Annotated[
        str,
        typer.Argument(
            help="water, sand, taylor-green, cylinder-flow, flag, cloth-sphere or plate."
        ),
    ],
    output: OutputOption,
    trajectories: Annotated[
        int | None, typer.Option(help="Training trajectory count; valid and test are additional.")
    ] = None,
    seed: int = 0,
    overrides: OverridesOption = None,
) -> None:
    """Generate a dataset with a built-in solver."""
    from simgnn import api

    api.generate(scene, output, trajectories, seed, _parse_overrides(overrides))
    _report_output(output)


@register_command
def import_(
    sources: Annotated[
        list[Path], typer.Argument(help="Files, directories or quoted glob patterns.")
    ],
    output: OutputOption,
    cases: Annotated[
        Path | None, typer.Option(help="A CSV table of each source's parameters and split.")
    ] = None,
    overrides: OverridesOption = None,
) -> None:
    """Convert sources into one native file, and print its summary."""
    from simgnn import api
    from simgnn.cli import printing

    api.save(api.open_dataset(sources, _parse_overrides(overrides), cases), output)
    printing.print_summary(api.inspect(output, brief=True))
    _report_output(output)


@register_command
def inspect(
    path: Annotated[Path, typer.Argument(help="A dataset, a rollout or a run.")],
    json: JsonOption = False,
    overrides: OverridesOption = None,
) -> None:
    """Summarize a dataset or a run, including its inferred metadata."""
    from simgnn import api
    from simgnn.cli import printing

    (printing.print_json if json else printing.print_summary)(
        api.inspect(path, _parse_overrides(overrides))
    )


@register_command
def train(
    context: typer.Context,
    data: DataArgument,
    output: OutputOption,
    config: Annotated[
        str,
        typer.Option(
            help="A preset (default, gns, gns-5-64, gns-10-128, meshgraphnets, gcn) or a TOML file."
        ),
    ] = "default",
    minutes: Annotated[
        float | None, typer.Option(help="Wall time for the whole command.  [default: 5]")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="Training step count, instead of --minutes.")
    ] = None,
    seed: int | None = None,
    device: DeviceOption = "auto",
    overrides: OverridesOption = None,
) -> None:
    """Train a simulator. Rerun the same command to resume."""
    from simgnn import api

    api.train(
        data, output, minutes=minutes, steps=steps, config=config, seed=seed,
        settings=_parse_overrides(overrides), device=device, started=context.obj,
    )  # fmt: skip
    _report_output(output)


@register_command
def rollout(
    run: RunArgument,
    data: DataArgument,
    output: OutputOption,
    split: SplitOption = "test",
    trajectory: Annotated[
        int | None, typer.Option(help="Roll out only this index of the split.")
    ] = None,
    start: StartOption = None,
    steps: StepsOption = None,
    device: DeviceOption = "auto",
    overrides: OverridesOption = None,
) -> None:
    """Predict trajectories from their first frames."""
    from simgnn import DivergedError, Simulator, api

    simulator = Simulator.load(run, device)
    try:
        api.write_rollouts(
            simulator, data, output, split, trajectory, start, steps, _parse_overrides(overrides)
        )
    except DivergedError as error:
        typer.echo(f"Error: {error} The preceding frames are in {output}.", err=True)
        raise typer.Exit(3) from None
    _report_output(output)


@register_command
def evaluate(
    run: RunArgument,
    data: DataArgument,
    split: SplitOption = "test",
    extend: Annotated[
        float, typer.Option(help="Test stability up to this multiple of the data's length.")
    ] = 1.0,
    report: Annotated[Path | None, typer.Option(help="Also write this HTML page.")] = None,
    json: JsonOption = False,
    device: DeviceOption = "auto",
) -> None:
    """Evaluate a simulator against a trivial baseline."""
    from simgnn import Simulator, api
    from simgnn.cli import printing

    scores = api.evaluate(Simulator.load(run, device), data, split, extend, report)
    (printing.print_json if json else printing.print_scores)(scores)
    if report:
        _report_output(report)


@register_command
def fit(
    run: RunArgument,
    data: DataArgument,
    find: Annotated[
        list[str],
        typer.Option(help="A parameter name, velocity, or velocities (per node). May be repeated."),
    ],
    frames: Annotated[
        str, typer.Option(help="Frames to match: all, last, or indices such as 50,100.")
    ] = "all",
    target: Annotated[
        Path | None, typer.Option(help="Match the shape of this source's last frame instead.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Output path for the fitted rollout.")
    ] = None,
    split: SplitOption = "test",
    trajectory: int = 0,
    start: StartOption = None,
    steps: StepsOption = None,
    minutes: Annotated[float, typer.Option(help="Time limit of the optimization.")] = 1.5,
    json: JsonOption = False,
    device: DeviceOption = "auto",
    overrides: OverridesOption = None,
) -> None:
    """Estimate parameters or initial velocities that match observed frames or a target shape."""
    from simgnn import Simulator, api
    from simgnn.cli import printing

    simulator = Simulator.load(run, device)
    if output:
        api.check_output(output, simulator, data, *([target] if target else []))
    frame_tokens = frames.replace(",", " ").split()
    result = api.fit(
        simulator, data, find, target=target, split=split, trajectory=trajectory,
        frames=[*map(int, frame_tokens)] if all(map(str.isdecimal, frame_tokens)) else frames,
        start=start, steps=steps, minutes=minutes, settings=_parse_overrides(overrides),
    )  # fmt: skip
    (printing.print_json if json else printing.print_fit_result)(result.to_dict())
    if output:
        api.save(result.trajectory, output)
        _report_output(output)


@register_command
def render(
    file: SourceArgument,
    output: OutputOption,
    split: OptionalSplitOption = None,
    trajectory: int = 0,
    color: Annotated[str, typer.Option(help="auto, speed, type, error or a field name.")] = "auto",
    overrides: OverridesOption = None,
) -> None:
    """Render a trajectory as MP4, GIF, PNG or HTML; a rollout next to its ground truth."""
    from simgnn import api, viz

    settings = viz.RenderSettings().with_changes({"color": color} | _parse_overrides(overrides))
    api.render(file, output, split, trajectory, **settings.model_dump())
    _report_output(output)


@register_command
def export(
    file: SourceArgument,
    output: OutputOption,
    split: OptionalSplitOption = None,
    trajectory: int = 0,
) -> None:
    """Export a trajectory as VTKHDF or PVD for ParaView; a rollout with ground truth and error."""
    from simgnn import api

    api.export(file, output, split, trajectory)
    _report_output(output)


@register_command
def adopt(
    checkpoint: Annotated[Path, typer.Argument(help="A CB-Geo gns model-*.pt.")],
    data: Annotated[Path, typer.Argument(help="Its training data, next to its metadata.json.")],
    output: OutputOption,
    edge_update: Annotated[
        str | None, typer.Option(help="added or doubled. By default inferred from the data.")
    ] = None,
    overrides: OverridesOption = None,
) -> None:
    """Convert a CB-Geo gns checkpoint to a run."""
    from simgnn import api

    api.adopt(checkpoint, data, output, edge_update, _parse_overrides(overrides))
    _report_output(output)
