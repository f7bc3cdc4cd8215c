"""Merges small independent all-reduces into buckets, which pay the latency once."""

from collections.abc import Hashable

import autoparallel as ap
from autoparallel.pass_api import WIRE_TYPE

from .communication import MatchedCollective, get_group, match_collectives
from .editing import estimate_output_bytes, try_merge_all_reduces


@ap.register_pass("fuse_collectives")
class FuseCollectives(ap.Pass):
    """Put each bucket at the position of its last AllReduce. The order of communication and results are unchanged."""

    def __init__(self, bucket_bytes: int = 256 * 1024) -> None:
        """`bucket_bytes` is the maximum size of a bucket. The default was not tuned."""
        self.bucket_bytes = bucket_bytes

    def run(self, parts: ap.Parts) -> bool:
        changed = False
        open_buckets: dict[Hashable, MatchedCollective] = {}
        for collective in match_collectives(parts):
            first = next(iter(collective.values()))
            if first.op_type != "AllReduce" or first.attributes.get_int("sync_op") == 0:
                continue
            if estimate_output_bytes(first) >= self.bucket_bytes:
                continue
            types = first.outputs[0].dtype, first.metadata_props.get(WIRE_TYPE)
            key = first.graph, get_group(first), first.attributes.get_string("op"), types
            merged = try_merge_all_reduces(open_buckets.get(key, {}), collective, self.bucket_bytes)
            open_buckets[key] = merged or collective
            changed |= bool(merged)
        return changed
