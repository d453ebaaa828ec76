# yaml-language-server: $schema=../../docs/matrix.schema.json
version: 1
images:
  - cuda: 13.0
    arch: RTX 3090
    variant: heat
    project: uv.lock       # the versions, and the row's Python
    pip: [-e .]            # the project's own package
    imports: [heat]
