"""The ordered list of all constraints. Each run stores the names of those that it uses."""

from pkgutil import resolve_name

from simgnn.errors import make_unknown_name_error
from simgnn.features.config import FeatureConfig
from simgnn.simulator.constraints.base import Constraint

# Each is "module:name" within this package.
_PATHS = (
    "momentum:MomentumConservation",
    "strain:StrainLimit",
    "boundaries:ObstacleContact",
    "boundaries:Walls",
    "boundaries:Outlets",
)
CONSTRAINTS: list[type[Constraint]] = [resolve_name(f"{__name__}.{path}") for path in _PATHS]


def select_constraints(config: FeatureConfig) -> list[Constraint]:
    """Build the constraints that the run names, or else all of `CONSTRAINTS` that apply."""
    registered = {constraint.name: constraint for constraint in CONSTRAINTS}
    names = config.constants.constraint_names
    for name in names or ():
        if name not in registered:
            raise make_unknown_name_error("constraint", name, registered)
    constraints = [registered[name](config) for name in (registered if names is None else names)]
    return [constraint for constraint in constraints if constraint.is_applicable()]
