# From the root of the checkout: docker build -f deploy/Dockerfile -t ropeway .
# PyPI's torch brings its own CUDA libraries, so a GPU's host needs only the driver and NVIDIA's container toolkit.
ARG BASE=docker.io/library/python:3.11.17-slim-bookworm@sha256:0a310eeecf4e1f5a0743f9a6520c90c88d089c903ca5fd283f501e3a805f5f89
FROM $BASE AS base

# This environment sees none of the base image's packages. The base image's pip installs into it.
RUN python -m venv --without-pip /opt/ropeway
ENV PATH=/opt/ropeway/bin:$PATH \
    PIP_PYTHON=/opt/ropeway/bin/python
WORKDIR /usr/src/ropeway

# The image gets the wheel alone, so that a key that lies among the sources is in none of its layers.
FROM base AS wheel
COPY . .
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint deploy/constraints.txt hatchling \
    && hatchling build --target wheel --directory /dist

FROM base

# For the CPU image, which has no CUDA, Triton or compiler: https://download.pytorch.org/whl/cpu
ARG TORCH_INDEX_URL=""

# The dependencies have a layer to themselves.
COPY pyproject.toml deploy/constraints.txt deploy/install_packages.py ./
RUN python install_packages.py "$TORCH_INDEX_URL"

# Triton compiles C at run time. Python's headers are in the base image.
# Debian withdraws old versions, so a pin would soon stop the build.
# hadolint ignore=DL3008
RUN if pip show --quiet triton 2>/dev/null; then \
        apt-get update \
        && apt-get install -y --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --uid 10001 --user-group --no-log-init --home-dir /tmp ropeway \
    && install -d -o 10001 -g 10001 /cache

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
