"""The record of the files that a source reads, which no output may replace."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from simgnn.errors import InputError


@dataclass(frozen=True, eq=False)
class SourceRecord:
    inputs: tuple[Path, ...]  # the files and directories that the user named
    list_files: Callable[[], Iterable[Path]]  # that are read, such as the frames of an index
    # (file, input directory, is_import) -> whether the file is earlier output of the same kind
    is_replaceable: Callable[[Path, Path, bool], bool]

    def check_output(self, output: Path, is_import: bool) -> None:
        if not output.is_file():
            return
        check_not_input(output, self.list_files())
        ancestors = {*output.resolve().parents, *output.parent.resolve().joinpath("_").parents}
        for directory in self.inputs:
            if directory.resolve() in ancestors and not self.is_replaceable(
                output, directory, is_import
            ):
                raise InputError(
                    f"The output {output} would overwrite a file in the input {directory}."
                )

    def relativize_inputs(self, directory: Path) -> list[str]:
        """Return the inputs near `directory`, relative to it. Distant paths are not disclosed."""
        directory = directory.resolve()
        paths = [path.resolve() for path in self.inputs]
        ancestor = [directory, *directory.parents][:3][-1]
        nested = [p for p in paths if p.is_relative_to(ancestor) or directory.is_relative_to(p)]
        return [path.relative_to(directory, walk_up=True).as_posix() for path in nested]


def check_not_input(output: Path, inputs: Iterable[Path]) -> None:
    """Raise if `output` is one of `inputs`, under any name or link."""
    for file in inputs if output.exists() else ():
        if file.exists() and output.samefile(file):
            raise InputError(
                f"The output {output} would overwrite {file}, which is an input. Choose another "
                "output path."
            )
