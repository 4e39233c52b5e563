# Builds and runs plans, and runs ONNX files, on x86. From the repository's root:
#   docker build -f export/Dockerfile -t pidnet .
#   docker run --rm --gpus all --user "$(id -u)" -v "$PWD":/data pidnet pidnet-build-engine --fp16
# Add `export` to EXTRAS for checkpoints and the bench's baseline; it brings torch.
# For a driver that stops at CUDA 12, put `tensorrt-cu12` in place of `tensorrt`.
FROM python:3.14-slim
ARG EXTRAS=cpu,tensorrt,video
COPY pyproject.toml README.md LICENSE /source/
COPY pidnet_deploy /source/pidnet_deploy
RUN pip install --no-cache-dir "/source[${EXTRAS}]" && rm -r /source
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PIDNET_CACHE=/data/.cache NUMBA_CACHE_DIR=/data/.cache/numba
WORKDIR /data
CMD ["pidnet-predict", "--help"]
