"""An off-screen PyVista window that covers one panel, with one VTK world unit per pixel."""

import numpy as np
from PIL import Image

from simgnn.viz.camera import View
from simgnn.viz.opengl import select_opengl_backend


class Canvas:
    def __init__(self, view: View) -> None:
        with select_opengl_backend():
            import pyvista

            # Override the user's global PyVista theme, including its anti-aliasing and lights.
            theme = pyvista.themes.Theme()
            theme.anti_aliasing = None
            self.plotter = pyvista.Plotter(
                off_screen=True,
                notebook=False,
                window_size=list(view.resolution),
                lighting="none",
                theme=theme,
            )
        self.view, renderer = view, self.plotter.renderer
        renderer.SetBackground(0.0, 0.0, 0.0)
        renderer.SetBackgroundAlpha(0.0)
        width, height = view.resolution
        depth = 4 * max(view.resolution)
        camera = renderer.GetActiveCamera()
        camera.ParallelProjectionOn()
        camera.SetParallelScale(height / 2)
        camera.SetFocalPoint(width / 2, height / 2, 0.0)
        camera.SetPosition(width / 2, height / 2, depth)
        camera.SetViewUp(0.0, 1.0, 0.0)
        camera.SetClippingRange(depth / 4, 2 * depth)
        self.window = renderer.GetRenderWindow()
        self.window.SetMultiSamples(0)
        self.window.SetAlphaBitPlanes(True)

    def project_to_window(
        self,
        position: np.ndarray,  # [nodes, dim]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return window coordinates [nodes, 2] and magnifications [nodes]."""
        size = self.view.resolution
        window_position, magnification = self.view.project_points(position)
        # Clip diverged positions, which would overflow float32.
        window_position = window_position.clip(-max(size), 2 * max(size))
        return window_position * (1, -1) + (0, size[1]), magnification

    def render_image(self) -> Image.Image:
        """Render the actors on a transparent background, with premultiplied alpha."""
        from vtkmodules.util.numpy_support import vtk_to_numpy
        from vtkmodules.vtkCommonCore import vtkUnsignedCharArray

        size, pixels = self.view.resolution, vtkUnsignedCharArray()
        self.window.Render()
        self.window.GetRGBACharPixelData(0, 0, size[0] - 1, size[1] - 1, 1, pixels, 0)
        return Image.frombytes("RGBa", size, vtk_to_numpy(pixels).data, "raw", "RGBa", 0, -1)

    def close(self) -> None:
        self.plotter.close()
