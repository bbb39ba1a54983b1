# Takes the place of vLLM's image, which is large and needs a GPU: Python, uv, a record that vLLM is
# installed, and a `vllm` command that uses the cache as an engine would.
ARG BASE
FROM $BASE
RUN apt-get update && apt-get install --yes --no-install-recommends python3 \
    && site=/usr/local/lib/python3.11/dist-packages && mkdir -p $site/vllm-0.36.0.dist-info \
    && printf 'Metadata-Version: 2.1\nName: vllm\nVersion: 0.36.0\n' >$site/vllm-0.36.0.dist-info/METADATA
COPY uv /usr/local/bin/
COPY ca-certificates.crt /etc/ssl/certs/
COPY --chmod=0755 engine.py /usr/local/bin/vllm
ENV UV_BREAK_SYSTEM_PACKAGES=1 UV_COMPILE_BYTECODE=1 SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
