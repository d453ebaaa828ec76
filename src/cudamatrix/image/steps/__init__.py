"""Scripts that a Dockerfile runs in the image. Each leaves what belongs in the image under /out, with fixed dates."""
