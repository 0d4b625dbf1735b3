# docs/installing.md describes the targets and the build arguments.
#
#   docker build -t ernie .                        docker run --gpus all ernie ernie train CONFIG
#   docker build -t ernie-test --target test .     docker run --gpus all ernie-test
#   docker build -t ernie-bench --target bench .   docker run --gpus all ernie-bench

# torch's wheels bring CUDA's libraries, so the smallest CUDA image is enough.
ARG BASE=nvidia/cuda:13.0.2-base-ubuntu24.04
FROM ${BASE} AS stack
ARG PYTHON=python3.12
# The compiler and Python's headers stay, because Triton builds its launchers at run time.
# Ubuntu and Debian withdraw superseded packages, so the release is their only lasting pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git make procps "$PYTHON-dev" "$PYTHON-venv" tini \
    && rm -rf /var/lib/apt/lists/* \
    && "$PYTHON" -m venv /opt/venv \
    && install --directory --mode 1777 /workspace /workspace/runs
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /workspace
COPY requirements /opt/requirements
ARG STACK=gpu
ARG PIP_EXTRA_INDEX_URL
# Packages are built without isolation from here on, because an isolated build would ignore these pins.
RUN cat "/opt/requirements/$STACK.txt" /opt/requirements/constraints.txt > /opt/pins.txt \
    && pip install --constraint /opt/pins.txt torch triton ninja pybind11 setuptools wheel
# tini passes `docker stop` on to the command.
ENTRYPOINT ["tini", "--"]


FROM stack AS test
COPY --chown=1000:1000 . .
RUN pip install --constraint /opt/pins.txt --no-build-isolation --editable ".[dev]"
# torch and Triton need a user name and a writable home for their caches, whatever id the container runs as.
ENV USER=ernie HOME=/tmp
USER 1000:1000
CMD ["pytest"]


# The rivals take long to compile, so they come before our source and survive its changes.
FROM stack AS rivals
COPY --from=nvidia/cuda:13.0.2-devel-ubuntu24.04 /usr/local/cuda-13.0 /usr/local/cuda-13.0
# Each flash-attn job takes several GB of memory.
ARG MAX_JOBS=4
ARG TORCH_CUDA_ARCH_LIST="8.0;9.0"
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
# Transformer Engine must use torch's cuDNN and NCCL, as a process can hold only one of each.
ARG NVIDIA_WHEELS=/opt/venv/lib/python3.12/site-packages/nvidia
ENV CUDA_HOME=/usr/local/cuda CUDNN_HOME=$NVIDIA_WHEELS/cudnn
RUN pip install --constraint /opt/pins.txt numpy packaging psutil \
    && CPATH="$NVIDIA_WHEELS/cudnn/include:$NVIDIA_WHEELS/nccl/include" \
    FLASH_ATTENTION_FORCE_BUILD=TRUE NVTE_PYTORCH_FORCE_BUILD=TRUE \
    pip install --constraint /opt/pins.txt --no-build-isolation --requirement /opt/requirements/bench.txt
# PyPI's `apex` is an unrelated package. The pin is a commit, as tag 25.09 still builds for sm_70, which CUDA 13 lacks.
RUN APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --constraint /opt/pins.txt --no-build-isolation \
    "apex @ git+https://github.com/NVIDIA/apex.git@6424da3b4faa6c8f062da4a48c424fff3f02d42d"


FROM rivals AS bench
COPY --chown=1000:1000 . .
RUN pip install --constraint /opt/pins.txt --no-build-isolation --editable ".[dev]"
ENV USER=ernie HOME=/tmp
USER 1000:1000
CMD ["python", "-m", "benchmarks"]


# The last stage is the one that is built by default. It has transformers for the tokenizers' teachers.
FROM stack AS runtime
RUN --mount=type=bind,target=/source,rw \
    pip install --constraint /opt/pins.txt --no-build-isolation "/source[transformers]"
COPY --chown=1000:1000 examples examples
ENV USER=ernie HOME=/tmp
USER 1000:1000
CMD ["ernie", "--help"]
