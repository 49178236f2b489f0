# Three targets: gpu (the default, for CUDA 13), gpu-cuda12 and cpu. docs/image.md has the commands.

# Any Debian or Ubuntu whose python3 is 3.11 or later. CUDA's libraries come with torch, and the driver from the host.
ARG BASE=debian:bookworm-slim
ARG PLATFORM=linux/amd64


# hadolint ignore=DL3029
FROM --platform=${PLATFORM} ${BASE} AS python
ARG DEBIAN_FRONTEND=noninteractive
# curl is for health checks. Debian keeps only the latest version of a package, so none is pinned.
# The file mainstay-image makes Mainstay's hints fit an image.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/mainstay \
    && ln -s mainstay-entrypoint /opt/mainstay/bin/text-generation-launcher \
    && touch /opt/mainstay/mainstay-image \
    && mkdir -p /opt/ml/model \
    && install -d -m 1777 /data
ENV PATH=/opt/mainstay/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port="true"
# Tells `mainstay deploy` that the image reads MAINSTAY_SECRETS_ARN.
LABEL mainstay.secrets="1"
EXPOSE 80 8080
# No USER: SageMaker runs a container as root, and TGI's caches are root's. Any --user works.
ENTRYPOINT ["mainstay-entrypoint"]
WORKDIR /usr/src
# The dependencies get a layer of their own, which a change to the source leaves as it is.
COPY pyproject.toml constraints.txt ./
RUN python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = project["optional-dependencies"]; print(*project["dependencies"], *extras["serve"], *extras["otlp"], sep="\n")' > requirements.txt


# Mainstay itself is built apart, so that the compiler of its CPU kernels stays out of the images.
FROM python AS wheel
ARG DEBIAN_FRONTEND=noninteractive
ARG PIP_INDEX_URL
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY . mainstay
RUN pip wheel --no-cache-dir --no-deps --wheel-dir wheel ./mainstay


FROM python AS cpu
# pip's default index has only torch's CUDA build, which is several times the size.
ARG TORCH_INDEX
ARG PIP_INDEX_URL
# hadolint ignore=DL3013
RUN torch="$(grep '^torch==' constraints.txt)+cpu" \
    && if ! pip install --no-cache-dir --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$torch"; then \
        echo "$torch could not be installed: pass --build-arg TORCH_INDEX=<PyTorch's index of CPU builds>" >&2; exit 1; \
    fi \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt \
    && rm -rf /opt/mainstay/lib/python3*/site-packages/torch/include /opt/mainstay/lib/python3*/site-packages/torch/test
COPY --from=wheel /usr/src/wheel wheel
# An install goes on without the kernels if they fail to compile, but an image should not.
RUN pip install --no-cache-dir --no-deps wheel/*.whl \
    && { [ "$(uname -m)" != x86_64 ] || ls /opt/mainstay/lib/python3*/site-packages/mainstay/engine/kernels/cpu/_avx2*.so; }
LABEL mainstay.cuda="none"


FROM python AS any-cuda
ARG DEBIAN_FRONTEND=noninteractive
# Triton compiles a small C module for its launches at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
# LD_LIBRARY_PATH is where Kubernetes' device plugins mount the driver.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64


FROM any-cuda AS gpu-cuda12
ARG PIP_INDEX_URL
COPY constraints-cuda12.txt ./
RUN sed -i -E '/^(cuda-bindings|torch|triton)==/d' constraints.txt \
    && cat constraints-cuda12.txt >> constraints.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY --from=wheel /usr/src/wheel wheel
RUN pip install --no-cache-dir --no-deps wheel/*.whl
LABEL mainstay.cuda="12.8"


FROM any-cuda AS gpu
ARG DEBIAN_FRONTEND=noninteractive
ARG PIP_INDEX_URL
COPY constraints-gpu.txt ./
# With ===, a CPU build of the same version is never taken in its place.
RUN sed -i 's/^torch==/torch===/' constraints.txt \
    && cat constraints-gpu.txt >> constraints.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
# flash-attn has no wheel for this torch, and takes hours of CPU to compile. Code for 8.0 also runs on 8.6 and 8.9.
ARG FLASH_ATTN=false
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
ARG MAX_JOBS
# hadolint ignore=DL3008,DL3013
RUN case "$FLASH_ATTN" in false) exit 0 ;; true) ;; *) echo "FLASH_ATTN must be true or false" >&2; exit 1 ;; esac \
    && apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && pip install --no-cache-dir --constraint constraints.txt 'cuda-toolkit[cccl,crt,nvcc,nvvm]' ninja wheel \
    && ln -s /opt/mainstay/lib/python3*/site-packages/nvidia/cu13 /tmp/cuda \
    && ln -s libcudart.so.13 /tmp/cuda/lib/libcudart.so \
    && CUDA_HOME=/tmp/cuda FLASH_ATTENTION_FORCE_BUILD=TRUE \
        pip install --verbose --no-cache-dir --no-build-isolation --constraint constraints.txt flash-attn \
    && python -c 'import flash_attn' \
    && pip uninstall --yes nvidia-cuda-cccl nvidia-cuda-crt nvidia-cuda-nvcc nvidia-nvvm ninja wheel \
    && apt-get purge --yes --auto-remove g++ \
    && rm -rf /tmp/cuda /var/lib/apt/lists/*
COPY --from=wheel /usr/src/wheel wheel
RUN pip install --no-cache-dir --no-deps wheel/*.whl
LABEL mainstay.cuda="13.0"
