"""The contexts of a kubeconfig. One that cannot be read has none, and `Api` says why."""

import os
from typing import Any

import yaml
from kubernetes import config

from watchword.kube.api import Json


def namespace_of(kubeconfig: str | None, context: str | None) -> str:
    contexts, current = _read(kubeconfig)
    return str(contexts.get(context or current, {}).get("namespace") or "default")


def context_names(kubeconfig: str | None) -> list[str]:
    return list(_read(kubeconfig)[0])


def _read(kubeconfig: str | None) -> tuple[dict[str, Json], str]:
    # The library's own list of contexts fails unless one of them is current.
    merged: Any = config.kube_config.KubeConfigMerger
    try:
        found = merged(kubeconfig or os.environ.get("KUBECONFIG") or config.KUBE_CONFIG_DEFAULT_LOCATION).config
        contexts = {each["name"]: dict(each["context"].value) for each in found["contexts"]}
        return contexts, found.safe_get("current-context") or ""
    except (config.ConfigException, OSError, yaml.YAMLError, ValueError, TypeError, AttributeError):
        return {}, ""
