"""device= on the batch types of real libraries. The meta device shows which tensors were moved."""

import subprocess
import sys

PROGRAM = """
import torch
from monai.data import MetaTensor, list_data_collate
from torch_geometric.data import Batch, Data
from torchvision import tv_tensors
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

from slabloader import DataLoader


def collate(indices):
    graph = Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0], [1]]))
    boxes = tv_tensors.BoundingBoxes(torch.ones(1, 4), format="XYXY", canvas_size=(8, 8))
    return {
        "graph": Batch.from_data_list([graph, graph]),
        "volume": list_data_collate([MetaTensor(torch.ones(1, 2, 2, 2), meta={"name": "a"})] * 2),
        "targets": ({"boxes": boxes},),
        "text": BatchEncoding({"input_ids": torch.ones(2, 3), "words": ["a", "b"]}),
        "output": BaseModelOutput(last_hidden_state=torch.ones(2)),
    }


for workers in (0, 1):
    (batch,) = DataLoader(range(2), 2, collate_fn=collate, num_workers=workers, device="meta")
    assert {name: type(value) for name, value in batch.items()} == {
        name: type(value) for name, value in collate(None).items()
    }
    graph, volume, boxes = batch["graph"], batch["volume"], batch["targets"][0]["boxes"]
    assert graph.x.is_meta and graph.batch.is_meta and graph.num_graphs == 2
    assert volume.is_meta and volume.meta["name"] == ["a", "a"] and volume.affine.is_cpu
    assert boxes.is_meta and type(boxes) is tv_tensors.BoundingBoxes and boxes.canvas_size == (8, 8)
    assert batch["text"].input_ids.is_meta and batch["text"]["words"] == ["a", "b"]
    assert batch["output"].last_hidden_state.is_meta and batch["output"][0].is_meta
"""


def test_batches_keep_their_types_and_metadata():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
