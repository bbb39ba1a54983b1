apiVersion: v2
name: kvtier
description: A node-local KV cache for LLM inference, with one daemon on each node
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
