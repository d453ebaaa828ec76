# yaml-language-server: $schema=../../docs/matrix.schema.json
version: 1
images:
  - cuda: 13.0
    torch: 2.11.0
    arch: 90
    variant: vllm
    pip: [vllm==0.26.0]
    imports: [vllm]
    entrypoint: [vllm, serve, --host, 0.0.0.0, --port, "8000"]
    cmd: [Qwen/Qwen3-0.6B]
    workdir: /srv
    user: 1000
    ports: [8000]
    labels: {org.opencontainers.image.title: vllm-service}
