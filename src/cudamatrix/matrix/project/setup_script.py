"""The arguments of setup.py's call to setup(), found without running it."""

from cudamatrix.matrix.project.setup_values import UNKNOWN
from cudamatrix.matrix.project.source_files import SourceFiles


def setup_arguments(files: SourceFiles, keys: tuple[str, ...]) -> dict[str, object]:
    return dict.fromkeys(keys, UNKNOWN)


def module_value(files: SourceFiles, module: str, name: str) -> object:
    return UNKNOWN
