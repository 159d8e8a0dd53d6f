"""Render particles with PyVista: discs in 2D and shaded spheres in 3D."""

import numpy as np
from PIL import Image

from simgnn.viz.camera import View
from simgnn.viz.canvas import Canvas

# Each particle is a sprite whose opacity falls to zero over its outermost pixel. On a software
# renderer this is several times faster than multisampling, but requires back-to-front order.
_SPRITE_SHADER = """
//VTK::Color::Impl
vec2 offset = offsetVCVSOutput.xy;
float pixel = length(dFdx(offset));
opacity = clamp((1.0 - length(offset)) / pixel + 0.5, 0.0, 1.0);
if (opacity <= 0.0) { discard; }
"""
_DISC_SHADER = """
// A darker outline distinguishes overlapping discs. It fades out on small discs.
float outline = smoothstep(1.0 - 2.0 * pixel, 1.0, length(offset));
ambientColor *= 1.0 - 0.3 * outline * smoothstep(0.0, 0.25, 0.4 - pixel);
"""
_SPHERE_SHADER = """
vec3 surface = vec3(offset, sqrt(max(1.0 - dot(offset, offset), 0.0)));
float lambert = max(dot(surface, normalize(vec3(-0.4, 0.6, 0.7))), 0.0);
float highlight = pow(max(dot(surface, normalize(vec3(-0.22, 0.33, 0.92))), 0.0), 36.0);
vec3 shaded = ambientColor * (0.42 + 0.72 * lambert) + 0.28 * highlight;
// Disable shading on spheres a few pixels wide, where it aliases.
ambientColor = mix(shaded, ambientColor, smoothstep(0.3, 0.9, pixel));
"""


class ParticleRenderer(Canvas):
    """A renderer that overwrites the arrays of one actor for each frame."""

    def __init__(self, view: View, radius: float, capacity: int) -> None:
        """Allocate arrays for up to `capacity` particles per frame. `radius` is in pixels."""
        super().__init__(view)
        import pyvista
        from vtkmodules.vtkRenderingCore import vtkActor, vtkPointGaussianMapper

        self._radius = radius
        self._cloud = pyvista.PolyData()
        self._cloud.points = np.zeros((capacity, 3), np.float32)
        self._cloud.point_data["radius"] = np.zeros(capacity, np.float32)
        self._cloud.point_data["color"] = np.zeros((capacity, 3), np.uint8)
        self._cloud.point_data.active_scalars_name = "color"

        mapper = vtkPointGaussianMapper()
        mapper.SetInputData(self._cloud)
        mapper.SetScaleArray("radius")
        mapper.SetColorModeToDirectScalars()
        mapper.EmissiveOff()
        mapper.SetBoundScale(1 + 1 / radius)
        mapper.SetSplatShaderCode(
            _SPRITE_SHADER + (_SPHERE_SHADER if view.camera.dim == 3 else _DISC_SHADER)
        )
        actor = vtkActor()
        actor.SetMapper(mapper)
        actor.ForceOpaqueOn()  # blend in array order, without a translucency pass
        actor.GetProperty().SetAmbient(1.0)
        actor.GetProperty().SetDiffuse(0.0)

        self.plotter.renderer.AddActor(actor)

    def render_frame(
        self,
        position: np.ndarray,  # [nodes, dim] in world coordinates
        colors: np.ndarray,  # [nodes, 3] uint8
    ) -> Image.Image:
        window_position, magnification = self.project_to_window(position)
        if position.shape[1] == 3:
            order = np.argsort(magnification.astype(np.float32))
            window_position = window_position[order]
            magnification = magnification[order]
            colors = colors[order]
        node_count, cloud = len(window_position), self._cloud
        np.asarray(cloud.points)[:node_count, :2] = window_position
        np.asarray(cloud["color"])[:node_count] = colors
        np.asarray(cloud["radius"])[:node_count] = self._radius * magnification
        np.asarray(cloud["radius"])[node_count:] = 0.0
        for array in (
            cloud.GetPoints(),
            *map(cloud.GetPointData().GetArray, ("color", "radius")),
        ):
            array.Modified()
        return self.render_image()
