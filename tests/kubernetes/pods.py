"""Starts the chart's pods on a Node."""

import collections
import json

import tomllib
from chart import render
from node import eventually

SEGMENTS = 8  # In each of engine.py's prompts.


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def launch(node, objects, **options):
    return node.start(pod_of(objects["DaemonSet"]), files=objects["ConfigMap"]["data"], **options)


def await_ready(daemon):
    eventually(lambda: daemon.probe("startup"))
    assert daemon.probe("readiness") == daemon.probe("liveness") == "ok\n"
    return daemon


def start_daemon(node, values="", **options):
    return await_ready(launch(node, render(values), **options))


def checked_settings(node, objects, **options):
    """What the image's kvtierd --check-config makes of the pod's file, arguments and variables."""
    [container] = pod_of(objects["DaemonSet"])["containers"]
    output = launch(node, objects, args=[*container["args"], "--check-config"], **options).output()
    assert "Warning" not in output
    return tomllib.loads(output)


class Engine:
    """The example's pod, with engine.py in the place of vLLM."""

    def __init__(self, node, values="", groups=(), **options):
        pod = pod_of(render(values)["Deployment"])
        pod["securityContext"]["supplementalGroups"] += groups
        self.container = node.start(pod, **options)
        self.error = ""
        self.counts = collections.Counter()

    def ask(self, *command):
        """Returns what the engine has counted since the previous command."""
        print(json.dumps(command), file=self.container.process.stdin, flush=True)
        answer = self.container.process.stdout.readline()
        assert answer, self.container.log
        counts, self.error = json.loads(answer)
        before, self.counts = self.counts, collections.Counter(counts)
        assert self.counts["wrong"] == 0
        return self.counts - before

    def serve(self, prompts):
        return self.ask("serve", list(prompts))

    def await_daemon(self):
        eventually(lambda: not self.serve([999])["refused"])
        return self
