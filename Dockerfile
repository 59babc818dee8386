# The `devel` image has nvcc, with which FlashInfer compiles its kernels at the first start.
# Its CUDA major version must be that of the torch in constraints.txt.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# Triton builds its launcher with gcc and Python's headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/vlm
ENV PATH=/opt/vlm/bin:$PATH PIP_NO_CACHE_DIR=1

# torch first, so that a change to the source does not download it again.
COPY constraints.txt /src/
RUN pip install -c /src/constraints.txt torch
COPY pyproject.toml README.md LICENSE /src/
COPY vlm /src/vlm
COPY api /src/api
COPY ui /src/ui
RUN pip install -c /src/constraints.txt '/src[cuda,docling]'

# Mount a volume on .cache to keep the models and the compiled kernels.
RUN useradd --create-home vlm && install -d -o vlm -g vlm /home/vlm/.cache
USER vlm
WORKDIR /home/vlm
ENV TRITON_CACHE_DIR=/home/vlm/.cache/triton

EXPOSE 8000
ENTRYPOINT ["vlm"]
CMD ["serve", "--host", "0.0.0.0"]
