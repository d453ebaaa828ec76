# yaml-language-server: $schema=../../docs/matrix.schema.json
version: 1
images:
  - cuda: 11.7
    arch: GTX 1080 Ti
    variant: fit
    project: environment.yml       # also gives the row's torch and Python
    copy: {./fit.py: /app/}
    imports: [hydra, tqdm]
