# yaml-language-server: $schema=../../docs/matrix.schema.json
version: 1
images:
  - cuda: 13.0
    arch: RTX 3090
    variant: heat
    project: pyproject.toml    # or uv.lock, to keep the versions that uv chose
    pip: [-e .]                # the project's own package
    imports: [heat]
