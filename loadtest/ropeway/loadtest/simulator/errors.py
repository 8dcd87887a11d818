"""The one error that the simulator raises."""


class SimulationError(Exception):
    """The settings cannot be simulated. The message says what to change."""
