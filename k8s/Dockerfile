# One image for Ray's head, workers and submitter, and for MLflow. Build from the repository's root:
#   docker build -f k8s/Dockerfile -t slutune:0.1.0-ray2.61.0 .
# PyTorch's wheels include CUDA. The -slim image lacks the C compiler that Triton needs at run time.
FROM python:3.14-trixie

# For a smaller image without CUDA, set this to https://download.pytorch.org/whl/cpu
ARG PIP_EXTRA_INDEX_URL
# uv reads these. As build arguments, they are not set in containers.
ARG UV_NO_CACHE=1
ARG UV_COMPILE_BYTECODE=1

RUN pip install --no-cache-dir uv==0.14.0

# The dependencies are a separate layer, which a change to the source does not invalidate.
# unsafe-best-match is pip's index strategy. uv's default would take a package only from the first
# index that has it, and PyTorch's index also has copies of dependencies at other versions.
WORKDIR /opt/slutune
COPY pyproject.toml constraints.txt ./
RUN uv pip install --python "$(command -v python)" \
    --constraints constraints.txt --requirements pyproject.toml \
    ${PIP_EXTRA_INDEX_URL:+--index "$PIP_EXTRA_INDEX_URL" --index-strategy unsafe-best-match}
COPY README.md ./
COPY k8s/job/rayjob.yaml k8s/job/
COPY search_spaces search_spaces/
COPY platform platform/
RUN uv pip install --python "$(command -v python)" --no-deps . && pip check

RUN useradd --uid 1000 --create-home slutune
USER 1000:1000
WORKDIR /home/slutune

# Variables in the image also apply to the containers that KubeRay adds. `ray start` sends a report
# even when usage statistics are disabled, so the report URL is a closed local port. GKE mounts the
# GPU driver in /usr/local/nvidia.
ENV HOME=/home/slutune \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    AWS_EC2_METADATA_DISABLED=true \
    MLFLOW_DISABLE_TELEMETRY=true \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Unless this file exists, Ray queries cloud metadata endpoints to detect the provider.
RUN echo 'cluster_name: slutune' > "$HOME/ray_bootstrap_config.yaml"

CMD ["slutune", "--help"]
