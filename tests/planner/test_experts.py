"""Fused mixtures of experts, on `tp` and on `ep`."""

import numpy as np
import onnx
import pytest

import autoparallel as ap
from autoparallel.compiler import annotate
from tests.support.clusters import build_mlp
from tests.support.experts import build_fused_moe
from tests.support.graphs import (
    assert_matches_reference,
    count_collectives,
    get_planned_layout,
    get_weight_share,
    make_random_feeds,
    partition_and_check,
)

BATCHES = [{"B": 1, "S": 1}, {"B": 5, "S": 7}]


def test_tp_shards_experts_with_one_collective():
    parts = partition_and_check(build_fused_moe(), mesh="2x2", feeds=BATCHES)
    assert sum(count_collectives(parts).values()) == 1
    assert get_weight_share(parts) < 0.52


@pytest.mark.parametrize(("mesh", "fraction"), [("ep=2", 1 / 2), ("ep=4", 1 / 3), ("dp=2,ep=3", 1 / 3)])
def test_ep_dispatches_tokens_with_all_to_all(mesh, fraction):
    parts = partition_and_check(build_fused_moe(), mesh=mesh, feeds=BATCHES)
    assert count_collectives(parts) == {"AllToAll": 2, "AllReduce": 1}
    assert get_planned_layout(parts, "w1") == "ep,_,_"
    assert get_weight_share(parts) < fraction + 0.02


def test_ep_and_tp_shard_experts_together():
    assert get_weight_share(partition_and_check(build_fused_moe(), mesh="ep=2,tp=2", feeds=BATCHES)) < 0.27


def test_all_tokens_routed_to_one_rank():
    router = np.zeros((16, 6))
    router[:, 4:] = 1, 2
    model = build_fused_moe(wr=router)
    feeds = [make_random_feeds(model, a=np.abs(make_random_feeds(model, B=rows, S=5)["a"])) for rows in (1, 4)]
    assert_matches_reference(model, ap.partition(model, "ep=3"), feeds, kinds=["segments", "native"])


def test_annotations_can_request_dispatch():
    assert count_collectives(partition_and_check(build_fused_moe(), "a=x,_,_ w1=x,_,_", feeds=BATCHES))["AllToAll"] == 2


def test_ep_is_free_axis_without_experts():
    summary = ap.partition(build_mlp(1), "ep=2").summary
    assert summary.dims == {"B": 1}
    assert "no experts" in summary.notes[0]


def test_mesh_search_tries_ep_only_for_model_with_experts():
    options = {"objective": "throughput", "dims": {"B": 64, "S": 1}, "plan_only": True}
    parts = ap.partition(build_fused_moe(experts=512), devices=4, cluster="dgx-h100", backend="nccl", **options)
    assert any("ep=" in candidate.mesh for candidate in parts.summary.meshes)
    assert not any("ep=" in candidate.mesh for candidate in ap.partition(build_mlp(2), devices=4).summary.meshes)


def test_empty_shard_of_inner_dim():
    partition_and_check(build_fused_moe(experts=2), "a=ep,_,_ w2=ep,_,8:tp*8", "ep=2,tp=9", feeds=BATCHES[1:])


def test_annotated_model_with_merged_dims_is_replanned_for_other_sizes(tmp_path):
    onnx.save(build_fused_moe(), tmp_path / "m.onnx")
    annotate(tmp_path / "m.onnx", "ep=2", tmp_path / "a.onnx")
    assert get_planned_layout(ap.partition(tmp_path / "a.onnx", "ep=2", dims={"B": 4}), "r") == "B:ep*S,_"
