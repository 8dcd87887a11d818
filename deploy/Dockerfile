# From the root of the checkout: docker build -f deploy/Dockerfile -t ropeway .
# PyPI's torch brings its own CUDA libraries, so a GPU's host needs only the driver and NVIDIA's container toolkit.
FROM python:3.11-slim-bookworm AS base

# The image gets the wheel alone, so that a key that lies among the sources is in none of its layers.
FROM base AS wheel
WORKDIR /usr/src/ropeway
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /dist .

FROM base

# Triton compiles C at run time. Python's headers are in the base image.
# Debian withdraws old versions, so a pin would soon stop the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-log-init --home-dir /tmp ropeway \
    && install -d -o 10001 -g 10001 /cache

# For a CPU-only torch, without several GB of CUDA: https://download.pytorch.org/whl/cpu
ARG TORCH_INDEX_URL=""

# The dependencies have a layer to themselves.
WORKDIR /usr/src/ropeway
COPY pyproject.toml deploy/constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >requirements.txt \
    && if [ -n "$TORCH_INDEX_URL" ]; then \
        pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX_URL" --constraint constraints.txt torch; \
    fi \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

COPY --from=wheel /dist ./
RUN pip install --no-cache-dir --no-deps ./*.whl

# Only /cache and /tmp are written. Some clusters, such as GKE, mount the driver under /usr/local/nvidia.
ENV HOME=/tmp \
    XDG_CACHE_HOME=/cache \
    TRITON_CACHE_DIR=/cache/triton \
    CUDA_CACHE_PATH=/cache/cuda \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache
WORKDIR /tmp
# A number, since Kubernetes cannot tell that a name is not root.
USER 10001:10001
EXPOSE 8000 50051 50061
ENTRYPOINT ["ropeway"]
CMD ["--help"]
