"""Share images: registries, SBOMs, exported files and the catalogue page."""
