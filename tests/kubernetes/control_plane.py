"""A real etcd, API server and controller manager on loopback. There is no kubelet or scheduler."""

import contextlib
import json
import secrets
import subprocess

from chart import Refused, run
from node import eventually

# The ports are free, since the tests have a network namespace of their own.
ETCD = "http://127.0.0.1:2379"
API = "https://127.0.0.1:6443"


class ControlPlane:
    def __init__(self, kubeconfig):
        self.kubeconfig = f"--kubeconfig={kubeconfig}"
        self._cache = f"--cache-dir={kubeconfig.parent / 'cache'}"

    def kubectl(self, *arguments, stdin=""):
        return run("kubectl", self.kubeconfig, self._cache, *arguments, stdin=stdin)

    def create(self, item, *flags):
        return self.kubectl("create", "--validate=strict", "-f-", *flags, stdin=json.dumps(item))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "-ojson", *arguments))

    def answers(self, *arguments):
        try:
            return self.kubectl(*arguments)
        except Refused:
            return None

    def add_namespace(self, name, security):
        labels = {"pod-security.kubernetes.io/enforce": security}
        metadata = {"name": name, "labels": labels}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        eventually(lambda: self.answers("get", "-n", name, "serviceaccount/default"))


@contextlib.contextmanager
def control_plane(directory):
    token = secrets.token_hex()
    (directory / "tokens").write_text(f"{token},test,test,system:masters\n")
    key = directory / "accounts.key"
    run("openssl", "genrsa", "-out", key)
    cluster = {"server": API, "certificate-authority": str(directory / "apiserver.crt")}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(kubeconfig))
    plane = ControlPlane(directory / "kubeconfig")

    with contextlib.ExitStack() as stack:

        def start(*command):
            log = stack.enter_context((directory / f"{command[0]}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)

        start("etcd", f"--data-dir={directory / 'etcd'}")
        start(
            "kube-apiserver",
            f"--etcd-servers={ETCD}",
            f"--cert-dir={directory}",
            f"--token-auth-file={directory / 'tokens'}",
            f"--service-account-issuer={API}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=TaintNodesByCondition",  # No kubelet says "ready".
        )
        eventually(lambda: plane.answers("get", "--raw=/readyz"), seconds=120)
        start(
            "kube-controller-manager",
            plane.kubeconfig,
            "--controllers=daemonset,deployment,replicaset,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )
        yield plane
