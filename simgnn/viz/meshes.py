"""Render a mesh with PyVista: filled cells in 2D and shaded surfaces in 3D."""

from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from simgnn.geometry.cell_types import find_boundary_facets, group_by_cell_type
from simgnn.viz.camera import View
from simgnn.viz.canvas import Canvas

if TYPE_CHECKING:  # importing it loads numba, which particle rendering does not need
    from simgnn.geometry.mesh import Mesh

_LIGHT_DIRECTION = np.array([-0.4, 0.6, 0.7]) / np.linalg.norm([-0.4, 0.6, 0.7])


def find_visible_cells(mesh: Mesh) -> list[np.ndarray]:  # each [cells, corners]
    """Return the lines, surface cells and boundary facets, grouped by corner count."""
    facets = find_boundary_facets(mesh.cells, mesh.types, 3)[0]
    cell_groups = [facets[facets[:, 3] < 0, :3], facets[facets[:, 3] >= 0]]
    cell_groups += [
        cells
        for cell_type, cells in group_by_cell_type(mesh.cells, mesh.types)
        if cell_type.dim < 3
    ]
    # Drop cells that wrap around a periodic axis, because they would span the whole image.
    corner_offsets = (mesh.rest[cells] - mesh.rest[cells[:, :1]] for cells in cell_groups)
    return [
        cells[(mesh.box.compute_offset(offsets, 0 * offsets) == offsets).all((1, 2))]
        for cells, offsets in zip(cell_groups, corner_offsets, strict=True)
    ]


class MeshRenderer(Canvas):
    """A renderer that overwrites the points and colors of one surface for each frame."""

    def __init__(self, view: View, mesh: Mesh, show_edges: bool) -> None:
        super().__init__(view)
        import pyvista
        from vtkmodules.vtkRenderingCore import vtkActor, vtkPolyDataMapper

        cell_groups = find_visible_cells(mesh)

        def pack_cells(groups: list[np.ndarray]) -> np.ndarray | None:
            rows = [np.insert(cells, 0, cells.shape[1], axis=1).ravel() for cells in groups]
            return np.concatenate(rows) if any(map(len, rows)) else None

        lines = pack_cells([cells for cells in cell_groups if cells.shape[1] == 2])
        faces = pack_cells([cells for cells in cell_groups if cells.shape[1] > 2])
        points = np.zeros((len(mesh.rest), 3), np.float32)
        self._surface = pyvista.PolyData(points, faces, lines=lines)
        self._surface.point_data["color"] = np.zeros((len(points), 3), np.uint8)
        self._surface.point_data.active_scalars_name = "color"
        mapper, actor = vtkPolyDataMapper(), vtkActor()
        mapper.SetInputData(self._surface)
        mapper.SetColorModeToDirectScalars()
        actor.SetMapper(mapper)
        actor_property = actor.GetProperty()
        actor_property.SetEdgeVisibility(show_edges)
        actor_property.SetEdgeColor(0.05, 0.06, 0.09)
        actor_property.SetEdgeOpacity(0.45)
        actor_property.SetLineWidth(1.0 if lines is None else 2.5)
        if view.camera.dim == 3:
            actor_property.SetAmbient(0.4)
            actor_property.SetDiffuse(0.68)
            self.plotter.add_light(
                pyvista.Light(position=tuple(_LIGHT_DIRECTION), light_type="camera light")
            )
        else:
            actor_property.LightingOff()
        self.plotter.renderer.AddActor(actor)
        self.window.SetMultiSamples(4)

    def render_frame(
        self,
        position: np.ndarray,  # [nodes, dim] in world coordinates
        colors: np.ndarray,  # [nodes, 3] uint8
    ) -> Image.Image:
        window_position, magnification = self.project_to_window(position)
        depth = self.view.compute_depth(magnification)
        np.asarray(self._surface.points)[:] = np.column_stack([window_position, depth])
        np.asarray(self._surface["color"])[:] = colors
        self._surface.GetPoints().Modified()
        self._surface.GetPointData().GetArray("color").Modified()
        return self.render_image()
