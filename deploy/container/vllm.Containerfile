# vLLM's own image with kvtier's connector. From the root of a checkout:
#   docker build -f deploy/container/vllm.Containerfile -t vllm-kvtier:0.36.0 client/python
ARG BASE=vllm/vllm-openai:v0.36.0

FROM $BASE
COPY pyproject.toml /tmp/kvtier/
COPY src /tmp/kvtier/src
RUN uv pip install --system --no-cache '/tmp/kvtier[vllm]' && rm -rf /tmp/kvtier
