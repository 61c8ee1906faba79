"""A service, as a Deployment and a Service. Kubernetes rolls, replaces and balances its replicas by itself.

Each version has its files in Secrets of its own, which stay until no pod of that version is left.
"""

import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from skyops.appliers.kubernetes import jobs, manifests, marks, pod_logs
from skyops.appliers.kubernetes.api import Object
from skyops.appliers.kubernetes.gang import Gang, condition, state, strayed
from skyops.appliers.kubernetes.manifests import CONTAINER
from skyops.appliers.kubernetes.nodes import Shape
from skyops.specs.model.errors import Fatal, Transient
from skyops.specs.model.infra import Launch, NodeGroup, Observed, Phase, Progress, Rank, Rollout
from skyops.specs.model.value import digest

KIND = "deployments"
VERSION = "skyops/version"
_LOG_TRIES = 5


def ensure(gang: Gang, want: Rollout, shape: Shape, launch: Launch, settings: Mapping[str, Any]) -> None:
    """The Deployment comes first, as it has the mark and owns the rest. New pods wait for their Secrets."""
    api, found, version, group = gang.api, gang.deployment, str(want.mark.attempt), want.replica.nodes
    assert isinstance(group, NodeGroup)
    if found and marks.is_going(found):
        return
    name, was = marks.name(found) if found else marks.name_of(want.mark, "group"), marks.notes(found) if found else {}
    stored: dict[str, int] = was.get("stored", {})  # by version, how many Secrets hold it whole
    packed = b"" if version in stored else jobs.pack(api, want.replica, shape, launch)
    if (parts := stored.get(version) or -(-len(packed) // jobs.SECRET_BYTES)) > jobs.MOST_SECRETS:
        raise Fatal("its files are larger than the 14 MiB that a replica can fetch by itself. Put some in the image")
    notes = was | {"changing": True, "ports": group.resources.ports, "type": settings.get("service_type", "ClusterIP")}
    notes["leaving"] = sorted({str(port) for pod in gang.pods for port in _ports_of(pod)})
    notes["port"] = want.replica.task.service and want.replica.task.service.ports
    meta = marks.noted(marks.metadata(want.mark, "group", "service"), notes)
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": want.surge or 1, "maxUnavailable": 0}}
    spec: Object = {"replicas": want.count, "strategy": strategy, "revisionHistoryLimit": 1, "paused": False}
    if not found or _version(found["spec"]["template"]) != version or _edited(found):
        spec["template"] = _template(name, want, group, shape, parts, settings)
    if found:
        parts_of = {f"/spec/{key}": value for key, value in spec.items()}
        found = api.replace(KIND, name, parts_of | {"/metadata/annotations": _annotations(found) | meta["annotations"]})
    else:
        spec["selector"] = {"matchLabels": {marks.ID: want.mark.uid}}
        body = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": meta | {"name": name}, "spec": spec}
        found = api.create(KIND, body)
    if not found:
        raise Transient(f"the Deployment {name} was made or deleted meanwhile")
    if packed:
        metas = [manifests.child(f"{name}-{version}-{part}", found, "Deployment") for part in range(parts)]
        jobs.store(api, packed, [manifests.merged(each, {"labels": {VERSION: version}}) for each in metas])
    gang.keep_service(_service(found))
    # The version before stays too: it is the one to go back to, also when it has no pod just now.
    needed = {version, was.get("version", version), *map(_version, gang.pods)}
    api.delete_all("secrets", f"{marks.ID}={want.mark.uid},{VERSION} notin ({','.join(sorted(needed))})")
    kept = {each: count for each, count in stored.items() if each in needed} | {version: parts}
    marks.note(api, KIND, found, changing=False, stored=kept, version=version, admitted=_essence(found))


def _template(
    name: str, want: Rollout, group: NodeGroup, shape: Shape, parts: int, settings: Mapping[str, Any]
) -> Object:
    version = str(want.mark.attempt)
    script = manifests.pod_script(
        "job.sh", name, group, node_count=1, is_replica=True, files_are_sent=False, group_names=[]
    )
    volume = {"projected": {"sources": [{"secret": {"name": f"{name}-{version}-{part}"}} for part in range(parts)]}}
    # Without the spec's hash, which a change of `replicas` alters: going back then finds the very same template.
    meta = marks.metadata(replace(want.mark, spec=""), "group", "service", group.resources.labels | {VERSION: version})
    template = manifests.with_readiness(manifests.pod_template(name, meta, group, shape, script, volume, settings))
    if queue := manifests.queue_of(group):
        template["metadata"]["labels"][manifests.QUEUE] = queue
    main = template["spec"]["containers"][0]
    numbers = manifests.port_numbers(group.resources.ports)
    theirs = [each for each in main.get("ports", ()) if each.get("containerPort") not in numbers]
    main["ports"] = [*({"name": f"p{port}", "containerPort": port} for port in numbers), *theirs]
    del template["spec"]["subdomain"]
    template["spec"]["restartPolicy"] = "Always"
    return template


def _service(deployment: Object) -> Object:
    notes, meta = marks.notes(deployment), manifests.child(marks.name(deployment), deployment, "Deployment")
    ports = {*manifests.port_numbers(notes.get("ports", ())), *map(int, notes.get("leaving", ()))}
    return manifests.ports_service(meta, [str(each) for each in sorted(ports)], notes.get("type", "ClusterIP"))


def _ports_of(pod: Object) -> list[int]:
    listed = pod["spec"]["containers"][0].get("ports", ())
    return [each["containerPort"] for each in listed if each.get("name") == f"p{each['containerPort']}"]


def _annotations(found: Object) -> Object:
    return dict(found["metadata"].get("annotations", {}))


def _version(found: Object) -> str:
    return marks.label(found, VERSION) or "0"


def _essence(deployment: Object) -> str:
    """`kubectl rollout restart` leaves this as it is."""
    return digest(deployment["spec"]["template"]["spec"])[:16]


def _edited(deployment: Object) -> bool:
    return marks.notes(deployment).get("admitted") != _essence(deployment)


def replicas(gang: Gang) -> list[Object]:
    """By rank, those of its latest version first."""
    version = gang.deployment and _version(gang.deployment["spec"]["template"])
    pods = (pod for pod in gang.pods if not marks.is_going(pod) and pod["status"].get("phase") != "Failed")
    return sorted(pods, key=lambda p: (_version(p) != version, p["metadata"]["creationTimestamp"], marks.name(p)))


def observed(gang: Gang) -> Observed:
    head, found, api, pods = gang.head, gang.deployment, gang.api, replicas(gang)
    assert head
    phase, detail, fields = Phase.DELETING, "", dict[str, Any]({"service.replicas": 0})
    if found and not marks.is_going(found):
        fields["service.replicas"], service = found["spec"]["replicas"], gang.ports_service()
        if changing := marks.notes(found).get("changing"):
            phase = Phase.CHANGING
        else:
            phase, detail = _phase(gang, found, pods)
        if not changing and (_edited(found) or found["spec"].get("paused")):
            fields["deployment"] = "it was paused, or its pods' template was edited"
        if not changing and (not service or strayed(service, _service(found))):
            fields["services"] = "it was edited" if service else "it is gone"
    ranks = tuple(Rank(Progress.SERVING if condition(pod, "Ready") else Progress.RUNNING) for pod in pods)
    port, info = (
        found and marks.notes(found).get("port"),
        gang.info(pods, {port for pod in pods for port in _ports_of(pod)}),
    )
    listed = [
        {"name": marks.name(pod), "version": int(_version(pod)), "ready": bool(condition(pod, "Ready")), "spot": False}
        | {"endpoint": (address := pod["status"].get("podIP")) and f"{address}:{port}"}
        for pod in pods
    ]
    id_ = api.id(marks.name(found) if found else marks.name(head).rsplit("-", 2)[0])
    info = {"endpoints": info["endpoints"], "replicas": listed}
    mark = marks.mark_on(head)
    return Observed("group", id_, api.infra, mark, phase, fields, ranks, gang.uses(), detail=detail, info=info)


def _phase(gang: Gang, found: Object, pods: list[Object]) -> tuple[Phase, str]:
    version, count = _version(found["spec"]["template"]), found["spec"]["replicas"]
    current = [pod for pod in pods if _version(pod) == version]
    awaited: list[Object | None] = [pod for pod in current if not condition(pod, "Ready")]
    seen = found.get("status", {}).get("observedGeneration", 0) >= found["metadata"]["generation"]
    if seen and not awaited and len(current) == count == len(pods):
        return Phase.UP, ""
    if why := next(filter(None, map(_failure, filter(None, awaited))), None):
        return Phase.UNWORKABLE, why
    refused = (condition(found, "ReplicaFailure") or {}).get("message")
    phase, detail = gang.obstacle(marks.name(found), [*awaited, None], lambda: refused)
    return phase, detail or f"{len(current) - len(awaited)} of {count} replicas of version {version} are ready"


def _last_end(pod: Object) -> Object | None:
    statuses = (each for each in pod["status"].get("containerStatuses", ()) if each["name"] == CONTAINER)
    return state(pod, "terminated") or next((each.get("lastState", {}).get("terminated") for each in statuses), None)


def _failure(pod: Object) -> str | None:
    if not (ended := _last_end(pod)) or ended.get("reason") in ("StartError", "ContainerCannotRun"):
        return None
    progress, code, *_ = [*str(ended.get("message", "")).split(), "", ""]
    causes = {
        "exited": f"run exited with {code}",
        "setup_failed": f"setup exited with {code}",
        "timed_out": "it did not pass its readiness probe in time",
    }
    cause = "it ran out of memory" if ended.get("reason") == "OOMKilled" else causes.get(progress)
    return cause and f"replica {marks.name(pod)} failed: {cause}"


def replica_log(gang: Gang, seen: Observed, rank: int) -> pod_logs.PodLog | None:
    """Of a version that fails, only its own replicas; of a replica that has failed, the try that did."""
    pod = next(iter(replicas(gang)[rank:]), None)
    if not pod or (seen.phase is Phase.UNWORKABLE and seen.mark and _version(pod) != str(seen.mark.attempt)):
        return None
    name = marks.name(pod)
    if condition(pod, "Ready") or not _last_end(pod):
        return pod_logs.read(gang.api, name)
    # The container may restart at any moment, so the pod's status cannot say which of its two logs is the failed try's.
    logs = []
    for _ in range(_LOG_TRIES):
        logs += [pod_logs.read(gang.api, name), pod_logs.read(gang.api, name, previous=True)]
        if whole := next((log for log in logs if log.has_result), None):
            return whole
        time.sleep(0.3)
    return max(logs, key=lambda log: sum(map(len, log.streams.values())))  # it was killed, as for want of memory
