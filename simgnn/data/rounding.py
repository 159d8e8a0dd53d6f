"""Recovery of a round number from an inexact measurement."""


def round_within_tolerance(value: float, tolerance: float) -> float:
    """Return the number with the fewest significant digits within `tolerance` of `value`."""
    rounded_values = (float(f"{value:.{digit_count}e}") for digit_count in range(17))
    return next((x for x in (0.0, *rounded_values) if abs(x - value) <= tolerance), value)
