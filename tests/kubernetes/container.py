"""Runs a container's spec from a pod with bubblewrap, which needs no cgroup and no service.

Each container gets user, PID, IPC, mount, network and UTS namespaces of its own.
"""

import functools
import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pyseccomp
from chart import Refused, run

IMAGES = Path(os.environ["KVTIER_TEST_IMAGES"])


@functools.cache
def _runtime_default_seccomp():
    """The default filter of CRI-O and Podman, for a container that has no capability."""
    profile = json.loads(Path("/usr/share/containers/seccomp.json").read_text())
    calls = pyseccomp.SyscallFilter(pyseccomp.ERRNO(profile["defaultErrnoRet"]))
    for rule in profile["syscalls"]:
        if "caps" in rule.get("includes", {}):
            continue
        allow = rule["action"] == "SCMP_ACT_ALLOW"
        conditions = [
            pyseccomp.Arg(
                one["index"],
                getattr(pyseccomp, one["op"].removeprefix("SCMP_CMP_")),
                one["value"],
                one["valueTwo"],
            )
            for one in rule["args"] or []
        ]
        for name in rule["names"]:
            if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:
                action = pyseccomp.ALLOW if allow else pyseccomp.ERRNO(rule["errnoRet"])
                calls.add_rule(action, name, *conditions)
    with tempfile.TemporaryFile() as file:
        calls.export_bpf(file)
        file.seek(0)
        return file.read()


def _expand(text, variables):
    """As the kubelet does."""
    return re.sub(
        r"\$\$|\$\((\w+)\)",
        lambda found: variables.get(found[1], found[0]) if found[1] else "$",
        text,
    )


class Container:
    def __init__(self, spec, pod, *, directory, volumes, secrets, first_uid):
        """`first_uid` is added to the container's users, but for root, to give the node's."""
        self.spec, self.pod = spec, pod
        self._log = directory / "log"
        root = IMAGES / spec["image"] / "root"
        image = json.loads((root.parent / "config.json").read_text())["OCIv1"]["config"]
        context = pod["securityContext"] | spec["securityContext"]
        assert context["readOnlyRootFilesystem"] and not context["allowPrivilegeEscalation"]
        assert context["capabilities"]["drop"] == ["ALL"]

        variables = dict(entry.split("=", 1) for entry in image["Env"])
        for source in spec.get("envFrom", []):
            variables |= secrets[source["secretRef"]["name"]]
        for entry in spec.get("env", []):
            variables[entry["name"]] = _expand(entry["value"], variables)
        command = (spec.get("command") or image["Entrypoint"]) + spec["args"]

        groups = [context["runAsGroup"], *context.get("supplementalGroups", [])]
        added = [f"+{name.lower()}" for name in context["capabilities"].get("add", [])]
        self._as_user = [
            *["setpriv", f"--reuid={context['runAsUser']}", f"--regid={groups[0]}"],
            *[f"--groups={','.join(map(str, groups))}", "--inh-caps=-all"],
            f"--bounding-set={','.join(['-all', *added])}",
            *["env", "-i", *(f"{name}={value}" for name, value in variables.items())],
        ]

        # A pod cannot set the limit on locked memory, and older nodes give it no more than this.
        bwrap = ["prlimit", "--memlock=65536", "bwrap", "--as-pid-1", "--cap-add", "ALL"]
        bwrap += [f"--unshare-{kind}" for kind in ("user", "pid", "ipc", "net", "uts")]
        bwrap += ["--ro-bind", root, "/", "--proc", "/proc", "--dev", "/dev"]
        bwrap += ["--ro-bind", "/sys", "/sys", "--chdir", spec.get("workingDir", "/")]
        for mount in spec["volumeMounts"]:
            (root / mount["mountPath"].lstrip("/")).mkdir(parents=True, exist_ok=True)
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            bwrap += [kind, volumes[mount["name"]], mount["mountPath"]]
        # The container reads its memory limit where a cgroup would show it. Nothing enforces it.
        if limit := spec["resources"]["limits"].get("memory"):
            (directory / "memory.max").write_text(str(int(limit.removesuffix("Mi")) << 20))
            cgroups = run("findmnt", "--types=cgroup2", "--first-only", "--noheadings", "-oTARGET")
            bwrap += ["--ro-bind", directory, cgroups.strip()]

        (info, its_info), (its_turn, turn) = os.pipe(), os.pipe()
        passed = [its_info, its_turn]
        bwrap += ["--info-fd", str(its_info), "--userns-block-fd", str(its_turn)]
        if context["seccompProfile"]["type"] == "RuntimeDefault":
            (directory / "seccomp").write_bytes(_runtime_default_seccomp())
            passed.append(os.open(directory / "seccomp", os.O_RDONLY))
            bwrap += ["--seccomp", str(passed[-1])]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*bwrap, *self._as_user, *(_expand(word, variables) for word in command)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                pass_fds=passed,
            )
        for descriptor in passed:
            os.close(descriptor)
        with open(info) as answer, open(turn, "w") as go_on:
            self.pid = json.load(answer)["child-pid"]
            Path(f"/proc/{self.pid}/uid_map").write_text(f"0 0 1\n1 {first_uid + 1} 65535")
            Path(f"/proc/{self.pid}/gid_map").write_text("0 0 65536")
            go_on.write("1")

    @property
    def log(self):
        return self._log.read_text()

    def output(self):
        """Waits for the container's end."""
        output, _ = self.process.communicate()
        if self.process.returncode != 0:
            raise Refused(output + self.log)
        return output

    def exec(self, *command):
        """With the container's namespaces, user and variables, but not its filter or limits."""
        return run("nsenter", f"--target={self.pid}", "--all", "--root", *self._as_user, *command)

    def get(self, path, port):
        """The body of a successful answer from a named port, or None.

        127.0.0.2 stands for the pod's address, where a server bound to 127.0.0.1 would not answer.
        """
        if self.process.poll() is not None:
            raise Refused(self.log)
        number = next(one["containerPort"] for one in self.spec["ports"] if one["name"] == port)
        curl = ["curl", "--fail", "--silent", "--noproxy", "*", f"http://127.0.0.2:{number}{path}"]
        enter = ["nsenter", f"--target={self.pid}", "--net"]
        done = subprocess.run([*enter, *curl], capture_output=True, text=True, check=False)
        return done.stdout if done.returncode == 0 else None

    def probe(self, kind):
        request = self.spec[f"{kind}Probe"]["httpGet"]
        return self.get(request["path"], request["port"])

    def stop(self, how=signal.SIGTERM):
        """Returns the exit code. Fails where the kubelet would have to kill the container."""
        os.kill(self.pid, how)
        return self.process.wait(self.pod.get("terminationGracePeriodSeconds", 30))
