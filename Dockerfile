# docker build --tag ds-dflash .
# The devel image has the compilers that Triton, torch.compile and DeepSpeed look for when a job runs.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

# These versions have run on a GPU. They have a layer of their own, as torch is most of the download.
# The image processors of some targets import torchvision.
RUN pip install torch==2.11.0 torchvision==0.26.0 'transformers==5.17.*' fla-core==0.6.2
COPY pyproject.toml README.md /opt/source/
COPY ds_dflash /opt/source/ds_dflash
RUN pip install '/opt/source[s3]'

# The base image's user "ubuntu". Kubernetes can check only a number for runAsNonRoot.
USER 1000
WORKDIR /home/ubuntu
# No shell or init program goes before it: `ds-dflash train` must get the container's SIGTERM.
ENTRYPOINT ["ds-dflash"]
CMD ["--help"]
