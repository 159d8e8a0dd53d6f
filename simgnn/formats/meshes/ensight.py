"""Read an EnSight 6 or EnSight Gold case with VTK."""

from collections.abc import Iterator
from pathlib import Path

import pyvista
from vtkmodules.vtkIOEnSight import vtkGenericEnSightReader

from simgnn.config import DataSettings
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.meshes.ensight_case import check_sections, read_entries
from simgnn.formats.meshes.mesh_parts import describe_omitted
from simgnn.formats.meshes.part_matching import Block, read_joined_frames
from simgnn.formats.vtk.files import catch_vtk_errors

_UNNAMED_PART = "particles"  # VTK gives no name to the measured geometry


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    check_sections(path)
    constant_names = [
        next((word for word in words if not word.isdigit()), key)
        for key, words in read_entries(path)
        if key.startswith("constant per")
    ]
    with catch_vtk_errors(path):
        reader = vtkGenericEnSightReader()
        reader.SetCaseFileName(str(path))
        reader.ReadAllVariablesOn()
        reader.UpdateInformation()
        times = reader.GetOutputInformation(0).Get(reader.GetExecutive().TIME_STEPS()) or [None]

    def read_blocks(step: int) -> tuple[list[Block], list[str]]:
        try:
            with catch_vtk_errors(path):
                reader.UpdateTimeStep(times[step] or 0.0)
        except InputError as error:
            if "stat failed" in str(error):
                raise InputError(f"A file of step {step + 1} of {path} does not exist.") from None
            raise
        output = pyvista.wrap(reader.GetOutput())
        blocks = [
            Block((output.get_block_name(index) or "").strip() or _UNNAMED_PART, data.copy())
            for index, data in enumerate(output)
            if data is not None
        ]
        return blocks, describe_omitted("as constants", constant_names)

    return read_joined_frames(path, times, read_blocks, settings)
