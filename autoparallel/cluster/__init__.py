"""The devices and links that a plan targets, and the cluster file that describes them."""

from autoparallel.cluster.file import format_cluster, read_cluster
from autoparallel.cluster.hardware import DEVICE_BACKENDS, Cluster, Device, Link, Route

__all__ = ["DEVICE_BACKENDS", "Cluster", "Device", "Link", "Route", "format_cluster", "read_cluster"]
