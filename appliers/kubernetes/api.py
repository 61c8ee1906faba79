"""One namespace of one context, as plain JSON.

The official client supplies the kubeconfig, credentials, TLS and proxy. Its generated models are not used: they are
slow to import and to fill, and its call signatures differ between versions.
"""

import json
import os
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

import msgspec

from skyops.specs.model.errors import Fatal, NoCapacity, Transient

Object = dict[str, Any]

PAGE = 500
_CONNECT, _READ = 5, 20
_GROUPS = {
    "jobs": "/apis/batch/v1",
    "deployments": "/apis/apps/v1",
    "selfsubjectaccessreviews": "/apis/authorization.k8s.io/v1",
}
_CLUSTER_WIDE = ("nodes", "namespaces", "selfsubjectaccessreviews")


class Refused(Fatal):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _kubeconfig(path: str | None) -> str:
    return path or os.environ.get("KUBECONFIG") or "~/.kube/config"


def read_contexts(path: str | None) -> tuple[dict[str, Object], str | None]:
    """Each context of the kubeconfig, and the name of the current one."""
    from kubernetes.config import ConfigException, kube_config

    try:
        merged = kube_config.KubeConfigMerger(_kubeconfig(path)).config
    except (ConfigException, OSError, ValueError) as failure:
        raise Fatal(f"cannot read the kubeconfig {_kubeconfig(path)}: {failure}") from None
    if merged is None:
        raise Fatal(f"there is no kubeconfig at {_kubeconfig(path)}. Set KUBECONFIG, or `kubeconfig` in skyops.yaml.")
    entries = (getattr(each, "value", each) for each in merged.value.get("contexts") or ())
    return {each["name"]: each.get("context") or {} for each in entries}, merged.value.get("current-context")


class Api:
    def __init__(self, context: str, namespace: str, kubeconfig: str | None) -> None:
        self.context, self.namespace, self._kubeconfig = context, namespace, kubeconfig
        self.infra = f"kubernetes/{context}"

    @cached_property
    def _client(self) -> Any:
        from kubernetes import client, config

        settings = client.Configuration()
        try:
            config.load_kube_config(_kubeconfig(self._kubeconfig), self.context, settings, persist_config=False)
        except config.ConfigException as failure:
            raise Fatal(f"cannot use the context {self.context}: {failure}") from None
        settings.connection_pool_maxsize = 32
        return client.ApiClient(settings)

    def id(self, name: str) -> str:
        return f"{self.context}/{self.namespace}/{name}"

    def get(self, kind: str, name: str) -> Object | None:
        return self._unless(404, "GET", self._path(kind, name))

    def list(self, kind: str, labels: str = "", *, fields: str = "", everywhere: bool = False) -> list[Object]:
        """All pages, or an error. Only a missing token ends a listing."""
        path, items = f"/api/v1/{kind}" if everywhere else self._path(kind), list[Object]()
        query: dict[str, Any] = {"labelSelector": labels, "fieldSelector": fields, "limit": PAGE}
        while True:
            page = msgspec.json.decode(self._request("GET", path, query))
            for item in page.get("items") or ():
                item["metadata"].pop("managedFields", None)  # most of its size
                items.append(item)
            if not (token := page["metadata"].get("continue")):
                return items
            query["continue"] = token

    def create(self, kind: str, body: Object) -> Object | None:
        """None if it exists already."""
        return self._unless(409, "POST", self._path(kind), body)

    def patch(self, kind: str, name: str, body: Object) -> Object | None:
        """A merge patch, which leaves alone all that it does not name. None if the object is gone."""
        return self._unless(404, "PATCH", self._path(kind, name), body)

    def replace(self, kind: str, name: str, parts: Mapping[str, Any]) -> Object | None:
        """Each JSON pointer's value, whole. None if the object is gone."""
        steps = [{"op": "add", "path": path, "value": value} for path, value in parts.items()]
        return self._unless(404, "PATCH", self._path(kind, name), steps)

    def delete(self, kind: str, found: Object) -> None:
        """That very object, with what it owns. The API's default would leave a Job's pods running."""
        options = {"propagationPolicy": "Foreground" if kind in ("jobs", "deployments") else "Background"}
        guard = {"preconditions": {"uid": found["metadata"]["uid"]}}
        self._unless(404, "DELETE", self._path(kind, found["metadata"]["name"]), options | guard)

    def delete_all(self, kind: str, labels: str) -> None:
        self._request("DELETE", self._path(kind), {"labelSelector": labels})

    def log(self, pod: str, container: str, tail: int | None = None, *, previous: bool = False) -> bytes:
        """Empty if the container has not started, or is gone."""
        try:
            query = {"container": container, "tailLines": tail, "previous": previous and "true"}
            data = self._request("GET", f"{self._path('pods', pod)}/log", query)
        except Refused as refusal:
            if refusal.status not in (400, 404):
                raise
            return b""
        return b"" if data.startswith(b"unable to retrieve container logs") else data

    def socket(self, pod: str, query: Mapping[str, Any]) -> Any:
        """A websocket to a command in a pod."""
        from kubernetes.stream import ws_client
        from websocket import WebSocketBadStatusException, WebSocketException

        settings = self._client.configuration
        url = f"ws{settings.host.removeprefix('http')}{self._path('pods', pod)}/exec?{urlencode(query, doseq=True)}"
        protocols = {"sec-websocket-protocol": "v5.channel.k8s.io,v4.channel.k8s.io"}
        try:
            return ws_client.create_websocket(settings, url, self._credentials() | protocols)
        except WebSocketBadStatusException as failure:
            raise self._refusal(failure.status_code, failure.resp_body or b"") from None
        except (WebSocketException, OSError) as failure:
            raise Transient(f"cannot reach the pod {pod}: {failure}") from None

    def _path(self, kind: str, name: str = "") -> str:
        scope = "" if kind in _CLUSTER_WIDE else f"/namespaces/{self.namespace}"
        return f"{_GROUPS.get(kind, '/api/v1')}{scope}/{kind}/{name}".rstrip("/")

    def _credentials(self) -> dict[str, str]:
        """Asked for anew each time, which is when the client refreshes a token."""
        return {
            each["key"]: each["value"] for each in self._client.configuration.auth_settings().values() if each["value"]
        }

    def _unless(self, status: int, method: str, path: str, body: object = None) -> Object | None:
        try:
            found: Object = json.loads(self._request(method, path, {}, body))
        except Refused as refusal:
            if refusal.status == 409 != status:  # it changed since it was read, and the next try reads it again
                raise Transient(str(refusal)) from None
            if refusal.status != status:
                raise
            return None
        return found

    def _request(self, method: str, path: str, query: Mapping[str, Any], body: object = None) -> bytes:
        import urllib3

        parameters = {key: value for key, value in query.items() if value}
        if method in ("POST", "PATCH"):
            parameters |= {"fieldManager": "skyops", "fieldValidation": "Strict"}
        patch = "application/json-patch+json" if isinstance(body, list) else "application/merge-patch+json"
        media = patch if method == "PATCH" else "application/json"
        try:
            response = self._client.rest_client.pool_manager.request(
                method,
                f"{self._client.configuration.host}{path}?{urlencode(parameters)}",
                body=None if body is None else json.dumps(body).encode(),
                headers={"Content-Type": media, "User-Agent": "skyops"} | self._credentials(),
                timeout=urllib3.Timeout(connect=_CONNECT, read=_READ),
                retries=False,
            )
        except urllib3.exceptions.HTTPError as failure:
            cause = str(failure).rpartition(": ")[2] or type(failure).__name__
            raise Transient(f"the API server of context {self.context} does not answer ({cause})") from None
        if response.status == 429 and (wait := response.headers.get("Retry-After", "")).isdigit():
            time.sleep(min(int(wait), 10))
        if response.status >= 300:
            raise self._refusal(response.status, response.data)
        return bytes(response.data)

    def _refusal(self, status: int, body: bytes) -> Exception:
        try:
            reason = json.loads(body)["message"]
        except (ValueError, KeyError, TypeError):
            reason = body.decode(errors="replace").strip()[:300]
        message = f"context {self.context} answered {status}: {reason}"
        raced = status == 409 and "resourcequotas" in reason  # with another write to the namespace's quota
        if raced or status in (410, 429) or status >= 500:  # 410: a listing took too long, and must start again
            return Transient(message)
        return NoCapacity(message) if status == 403 and "exceeded quota" in reason else Refused(status, message)
