# Small enough for any machine, with the images that tools/test-kubernetes builds.
image: {repository: kvtier, tag: new}
config: {ram: 64MiB, ssd: 1GiB}
vllm: {enabled: true, image: "engine:new"}
