"""The values that setup.py is evaluated with. Whatever cannot be known without running it is an Unknown."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Unknown:
    """A list or dict that holds one of these may have any other items too."""

    why: str


UNKNOWN = Unknown("only running the code would tell")
VARIES = Unknown("it depends on the Python or the torch that builds the package")
