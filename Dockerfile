# The GPU stack: Python 3.12, CUDA 13.0, and the torch and triton of requirements/gpu.txt.
#
#   docker build -t ernie .                        docker run --gpus all ernie ernie train CONFIG
#                                                  docker run --gpus all --ipc host ernie torchrun ...
#   docker build -t ernie-test --target test .     docker run --gpus all ernie-test
#   docker build -t ernie-bench --target bench .   docker run --gpus all ernie-bench
#
# The working folder is /workspace. Mount data and runs below it, and pass --user if your id is not 1000.

# torch's wheels bring CUDA's libraries, so the smallest CUDA image is enough.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04 AS stack
# The compiler and Python's headers stay, because Triton builds its launchers at run time.
# Ubuntu withdraws superseded packages, so the release is their only lasting pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git make python3.12-dev python3.12-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3.12 -m venv /opt/venv \
    && install --directory --mode 1777 /workspace /workspace/runs
# torch and Triton need a user name and a writable home for their caches, whatever id the container runs as.
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 USER=ernie HOME=/tmp
WORKDIR /workspace
COPY requirements /opt/requirements
RUN pip install -r /opt/requirements/gpu.txt -c /opt/requirements/constraints.txt
# tini passes `docker stop` on to the command.
ENTRYPOINT ["tini", "--"]


FROM stack AS test
COPY --chown=1000:1000 . .
RUN pip install -r requirements/gpu.txt -c requirements/constraints.txt --editable ".[dev]"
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
# Later Transformer Engine wheels call into a newer cuBLAS than CUDA 13.0 has, and this one accepts no later flash-attn.
RUN pip install -c /opt/requirements/constraints.txt ninja numpy packaging psutil setuptools wheel \
    && CPATH=$NVIDIA_WHEELS/cudnn/include:$NVIDIA_WHEELS/nccl/include \
    FLASH_ATTENTION_FORCE_BUILD=TRUE NVTE_PYTORCH_FORCE_BUILD=TRUE \
    pip install --no-build-isolation -r /opt/requirements/gpu.txt -c /opt/requirements/constraints.txt \
    flash-attn==2.8.3 "transformer-engine[pytorch,core-cu13]==2.12.0" liger-kernel==0.8.7
# PyPI's `apex` is an unrelated package. The pin is a commit, as tag 25.09 still builds for sm_70, which CUDA 13 lacks.
RUN APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation -c /opt/requirements/constraints.txt \
    "apex @ git+https://github.com/NVIDIA/apex.git@6424da3b4faa6c8f062da4a48c424fff3f02d42d"


FROM rivals AS bench
COPY --chown=1000:1000 . .
RUN pip install -r requirements/gpu.txt -c requirements/constraints.txt --editable ".[dev]"
USER 1000:1000
CMD ["python", "-m", "benchmarks"]


# The last stage is the one that is built by default.
FROM stack AS runtime
RUN --mount=target=/source,readwrite \
    pip install -r /source/requirements/gpu.txt -c /source/requirements/constraints.txt /source
COPY --chown=1000:1000 examples examples
USER 1000:1000
CMD ["ernie", "--help"]
