"""One pinned file."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Source = Literal["debian", "debian-security", "conda-forge", "pypi", "pytorch"]


class Package(BaseModel):
    """`path` is relative to the source's root; for a Python index, which picks its own folders, it is the file name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    source: Source
    name: str = Field(pattern=r"^\w[\w.+-]*$")
    version: str = Field(pattern=r"^\w[\w.+:~!-]*$")
    path: str = Field(pattern=r"^\w[\w.+~!%-]*(/\w[\w.+~!%-]*)*$")
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    size: int | None = Field(default=None, ge=0)
    snapshot: str | None = Field(default=None, pattern=r"^\d{8}T\d{6}Z$")

    @property
    def filename(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def kind(self) -> Literal["deb", "conda", "wheel", "sdist"]:
        if self.source.startswith("debian"):
            return "deb"
        if self.source == "conda-forge":
            return "conda"
        return "wheel" if self.path.endswith(".whl") else "sdist"
