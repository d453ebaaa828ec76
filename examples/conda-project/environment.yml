name: fit
channels: [pytorch, nvidia, conda-forge]
dependencies:
  - python=3.11
  - pytorch=2.0.1
  - pytorch-cuda=11.7
  - tqdm=4.65
  - pip
  - pip:
      - hydra-core==1.3.2
