version: 1
images:
  - {cuda: 11.7, arch: 61, libraries: [], variant: released, pip: [six==1.17.0]}
