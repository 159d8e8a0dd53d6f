"""Select an OpenGL backend that works on this machine."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from simgnn.errors import InputError

_BACKEND_VARIABLE = "VTK_DEFAULT_OPENGL_WINDOW"

# VTK crashes if a library or driver is missing, so probe each backend in a subprocess.
_PROBE_SCRIPT = """
import os, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import vtkmodules.vtkRenderingOpenGL2
from vtkmodules.vtkRenderingCore import vtkRenderer, vtkRenderWindow
window = vtkRenderWindow()
window.SetOffScreenRendering(True)
window.SetSize(8, 8)
window.AddRenderer(vtkRenderer())
window.Render()
os._exit(0 if "OpenGL version" in window.ReportCapabilities() else 1)
"""


@contextmanager
def select_opengl_backend() -> Iterator[None]:
    """Make VTK windows created in this context use a working backend, or raise `InputError`."""
    if sys.platform != "linux":  # macOS and Windows include OpenGL
        yield
        return
    # Mesa exports its LLVM symbols, which crashes Triton if Triton is loaded later. Parts of torch
    # import Triton, so load it first.
    with suppress(ImportError):
        import triton  # noqa: F401
    requested = os.environ.get(_BACKEND_VARIABLE)
    # Setting the window class also suppresses VTK's warning about a missing X server.
    os.environ[_BACKEND_VARIABLE] = _find_window_class(requested)
    try:
        yield
    finally:
        if requested is None:
            del os.environ[_BACKEND_VARIABLE]
        else:
            os.environ[_BACKEND_VARIABLE] = requested


@cache
def _find_window_class(requested: str | None) -> str:
    window_classes = ["vtkEGLRenderWindow", "vtkOSOpenGLRenderWindow"]
    if os.environ.get("DISPLAY"):
        window_classes.insert(0, "vtkXOpenGLRenderWindow")
    for window_class in [requested] if requested else window_classes:
        command = [sys.executable, "-P", "-c", _PROBE_SCRIPT]
        probe = subprocess.run(
            command, env=os.environ | {_BACKEND_VARIABLE: window_class}, capture_output=True
        )
        if probe.returncode == 0:
            return window_class
    raise InputError(
        "Rendering requires OpenGL, but no backend (X display, EGL or OSMesa) works. "
        "On Debian or Ubuntu: sudo apt-get install libegl1 libgl1-mesa-dri (or libosmesa6). "
        "On Fedora: sudo dnf install mesa-libEGL mesa-dri-drivers."
        + (f" Only {requested} was tried, as set by {_BACKEND_VARIABLE}." if requested else "")
    )
