"""Real Kubernetes clusters from kube-rig.sh, started once for all test processes, and a namespace for each test."""

import base64
import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.rigs.project import ROOT, eventually
from tests.rigs.servers import installing, locked, unavailable

SCRIPT = Path(__file__).with_name("kube-rig.sh")
PREFIX = Path(os.environ.get("KUBE_RIG_PREFIX", "/opt/skyops-kube-rig"))
IMAGE = "localhost/rig/busybox:1"
_ENVIRONMENT = dict(os.environ)  # as it was before any test, with the machine's own package sources


def rig(*words):
    env = _ENVIRONMENT | {"KUBE_RIG_PREFIX": str(PREFIX)}
    return subprocess.run(
        ["bash", SCRIPT, *map(str, words)], env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )


def obstacle():
    """Why this machine cannot run the rig, after trying to install it."""
    if os.geteuid() != 0:
        return "the Kubernetes rig needs root"
    if (PREFIX / "bin/coredns").exists() and shutil.which("containerd") and Path("/bin/bash-static").exists():
        return None
    if not (shutil.which("apt-get") and shutil.which("micromamba")):
        return "installing the Kubernetes rig needs apt-get and micromamba"
    with installing():
        done = rig("install", PREFIX)
    return f"the Kubernetes rig could not be installed: {done.stderr.strip()[-500:]}" if done.returncode else None


def start(shared, name, *flags):
    """The cluster of that name, which the first process to ask for it starts."""
    if not Path("/sys/fs/cgroup/cpu/tasks").exists():
        pytest.skip("the Kubernetes rig's node needs a kernel with cgroup v1")
    folder, verdict = shared / f"kube-{name}", shared / "kube.verdict"
    with locked(shared / "kube.lock"):
        if not verdict.exists():
            verdict.write_text(obstacle() or "")
        if reason := verdict.read_text():
            unavailable(reason)
        cluster = Cluster(folder)
        if not (folder / "kubeconfig").exists():
            done = rig("up", folder, *flags)
            assert done.returncode == 0, done.stderr
            cluster.prepare(with_node=not flags)
    return cluster


def stop_all(shared):
    for marker in shared.glob("kube-*/.kube-rig"):
        rig("down", marker.parent)


@dataclass
class Cluster:
    folder: Path

    def kubectl(self, *words, stdin=None):
        command = [
            PREFIX / "bin/kubectl",
            "--kubeconfig",
            self.folder / "kubeconfig",
            "--cache-dir",
            self.folder / "state/cache",
        ]
        text = stdin if stdin is None or isinstance(stdin, str) else json.dumps(stdin)
        done = subprocess.run([*command, *map(str, words)], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, *objects):
        self.kubectl("create", "-f", "-", stdin={"apiVersion": "v1", "kind": "List", "items": objects})

    def prepare(self, *, with_node):
        """Nothing provisions volumes here, so there is a pool of them. The cluster with no node gets a made-up one."""
        self.kubectl("create", "-f", ROOT / "examples/kubernetes/rbac-nodes.yaml")
        default = {"name": "pool", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
        settings = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
        self.create(
            {
                "apiVersion": "storage.k8s.io/v1",
                "kind": "StorageClass",
                "metadata": default,
                "allowVolumeExpansion": True,
            }
            | settings
        )
        if with_node:
            self.kubectl("label", "node", "rig-node", "nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3")
            self.create(*map(self.volume, range(80)))
        else:
            room = {"cpu": "8", "memory": "32Gi", "pods": "10", "nvidia.com/gpu": "1"}
            meta = {"name": "small", "labels": {"cloud.google.com/gke-accelerator": "nvidia-h100-80gb"}}
            self.create(
                {
                    "apiVersion": "v1",
                    "kind": "Node",
                    "metadata": meta,
                    "status": {"capacity": room, "allocatable": room},
                }
            )

    def volume(self, index):
        (path := self.folder / "volumes" / str(index)).mkdir()
        anywhere = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]}
        spec = {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
            "storageClassName": "pool",
        }
        spec |= {"local": {"path": str(path)}, "nodeAffinity": {"required": anywhere}}
        return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": f"pool-{index}"}, "spec": spec}


class Namespace:
    """With a service account that has the documented Role and nothing else."""

    def __init__(self, cluster, name=None):
        self.cluster, self.name = cluster, name or f"t-{uuid.uuid4().hex[:8]}"
        cluster.kubectl("create", "namespace", self.name)
        self.kubectl("create", "-f", ROOT / "examples/kubernetes/rbac.yaml")
        self.token = self.kubectl("create", "token", "skyops").strip()
        eventually(lambda: len(self.get("serviceaccounts")) == 2)

    def kubectl(self, *words, stdin=None):
        return self.cluster.kubectl("-n", self.name, *words, stdin=stdin)

    def get(self, kinds):
        return json.loads(self.kubectl("get", kinds, "-o", "json"))["items"]

    def names(self, kinds):
        return [each["metadata"]["name"] for each in self.get(kinds)]

    def everything(self):
        return [name for name in self.names("jobs,pods,services,secrets,configmaps,pvc") if name != "kube-root-ca.crt"]

    def running(self):
        pods = self.get("pods")
        return sorted(
            p["metadata"]["name"]
            for p in pods
            if p["status"]["phase"] == "Running" and "deletionTimestamp" not in p["metadata"]
        )

    def evict(self, pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.kubectl("create", "--raw", f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction", "-f", "-", stdin=body)

    def allow_nodes(self):
        self.cluster.kubectl(
            "create",
            "clusterrolebinding",
            self.name,
            "--clusterrole=skyops-nodes",
            f"--serviceaccount={self.name}:skyops",
        )

    def entries(self, context):
        admin = json.loads(self.cluster.kubectl("config", "view", "--raw", "--flatten", "-o", "json"))
        return {
            "clusters": {"name": context, "cluster": admin["clusters"][0]["cluster"]},
            "users": {"name": context, "user": {"token": self.token}},
            "contexts": {"name": context, "context": {"cluster": context, "user": context, "namespace": self.name}},
        }

    def close(self):
        if (self.cluster.folder / "kubeconfig").exists():
            self.kubectl("delete", "jobs,pods", "--all", "--wait=false", "--grace-period=1")


def write_kubeconfig(path, **contexts):
    entries = [namespace.entries(name) for name, namespace in contexts.items()]
    sections = {key: [each[key] for each in entries] for key in ("clusters", "users", "contexts")}
    path.write_text(
        json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": next(iter(contexts))} | sections)
    )


@contextmanager
def admission(namespace, **patches):
    """While this lasts, the API server mutates what is created in the namespace."""
    folder, script = namespace.cluster.folder, SCRIPT.with_name("kube_webhook.py")
    command = ["bash", SCRIPT, "enter", folder, sys.executable, script, folder / "state/pki", json.dumps(patches)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        authority = base64.b64encode((folder / "state/pki/ca.crt").read_bytes()).decode()
        rule = {"operations": ["CREATE"], "apiGroups": ["", "batch"], "apiVersions": ["v1"]}
        hook = {
            "name": "tests.example.com",
            "clientConfig": {"url": f"https://127.0.0.1:{int(server.stdout.readline())}", "caBundle": authority},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
            "rules": [rule | {"resources": ["pods", "jobs", "persistentvolumeclaims"]}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        namespace.cluster.create(kind | {"metadata": {"name": namespace.name}, "webhooks": [hook]})
        time.sleep(1)  # the API server reads it from a cache
        try:
            yield
        finally:
            namespace.cluster.kubectl("delete", "mutatingwebhookconfiguration", namespace.name)
