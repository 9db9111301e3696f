# apex-adapt with the CPU kernels. Build it with `bash scripts/docker/image.sh build cpu`.
ARG PYTHON_VERSION=3.11.13
ARG BASE=docker.io/library/python:${PYTHON_VERSION}-slim-bookworm

FROM ${BASE} AS build
COPY scripts/docker/install_packages.sh scripts/docker/install_torch.sh /steps/
RUN bash /steps/install_packages.sh g++
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN bash /steps/install_torch.sh cpu /opt/venv
COPY . /source
RUN bash /source/scripts/docker/install_apex_adapt.sh cpu /opt/venv

FROM ${BASE}
COPY scripts/docker/install_packages.sh scripts/docker/check.sh /steps/
# torch.compile needs a compiler as it runs.
RUN bash /steps/install_packages.sh libgomp1 gcc g++ libc6-dev
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH}
RUN bash /steps/check.sh cpu
WORKDIR /workspace
CMD ["apex-adapt", "doctor"]
