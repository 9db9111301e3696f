# apex-adapt with the CUDA kernels. Build it with `bash scripts/docker/image.sh build cuda`.
# NVIDIA's image lends only nvcc: torch brings its own CUDA libraries, and our runtime is static.
ARG PYTHON_VERSION=3.11.13
ARG BASE=docker.io/library/python:${PYTHON_VERSION}-slim-bookworm
ARG CUDA_VERSION=13.0.2
ARG TOOLKIT=docker.io/nvidia/cuda:${CUDA_VERSION}-devel-ubuntu22.04

FROM ${TOOLKIT} AS toolkit

FROM ${BASE} AS build
COPY scripts/docker/install_packages.sh scripts/docker/install_torch.sh /steps/
RUN bash /steps/install_packages.sh g++
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cu130
RUN bash /steps/install_torch.sh cuda /opt/venv
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
COPY . /source
ARG TORCH_CUDA_ARCH_LIST=""
RUN bash /source/scripts/docker/install_apex_adapt.sh cuda /opt/venv

FROM ${BASE}
COPY scripts/docker/install_packages.sh scripts/docker/check.sh /steps/
# torch compiles as it runs: for torch.compile, and for those eager CUDA ops that use Triton.
RUN bash /steps/install_packages.sh libgomp1 gcc g++ libc6-dev
COPY --from=build /opt/venv /opt/venv
# The NVIDIA Container Toolkit reads the last two, and mounts the host's driver.
ENV PATH=/opt/venv/bin:${PATH} \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN bash /steps/check.sh cuda
WORKDIR /workspace
CMD ["apex-adapt", "doctor"]
