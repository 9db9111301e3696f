# apex-adapt for Ascend. Build it with `bash scripts/docker/image.sh build npu`.
# The base has g++ and libgomp, and an entry point that sets up CANN's environment.
ARG PYTHON_VERSION=3.11
ARG CANN_VERSION=9.1.0
ARG CHIP=910b
ARG BASE=docker.io/ascendai/cann:${CANN_VERSION}-${CHIP}-ubuntu22.04-py${PYTHON_VERSION}

FROM ${BASE} AS build
COPY scripts/docker/install_torch.sh /steps/
# The newest that Huawei pairs with this CANN. torch_npu refuses a CUDA build of torch.
ARG TORCH_VERSION=2.12.0
ARG CANN_VERSION
# By default, the release that Huawei pairs with this torch and this CANN.
ARG TORCH_NPU_VERSION=""
# By default, the triton-ascend that goes with this CANN. Huawei has releases that PyPI lacks.
ARG TRITON_VERSION=""
ARG TRITON_INDEX=https://repo.huaweicloud.com/ascend/repos/pypi
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN bash /steps/install_torch.sh npu /opt/venv
COPY . /source
RUN bash /source/scripts/docker/install_apex_adapt.sh npu /opt/venv

FROM ${BASE}
COPY scripts/docker/check.sh /steps/
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH}
RUN bash /steps/check.sh npu
WORKDIR /workspace
CMD ["apex-adapt", "doctor"]
