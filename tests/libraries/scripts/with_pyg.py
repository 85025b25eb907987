"""PyG's loaders. NodeLoader wraps torch's iterator, unless it filters in the workers."""

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader, NodeLoader
from torch_geometric.nn import GCNConv, global_mean_pool
from torch_geometric.sampler import BaseSampler, SamplerOutput
from tracing import scenario

FEATURES = 256


def graph(nodes):
    return Data(torch.randn(nodes, FEATURES), torch.randint(nodes, (2, 4 * nodes)), y=torch.rand(nodes))


class RandomInEdges(BaseSampler):
    """PyG's own neighbour sampler needs pyg-lib, which is compiled for each torch."""

    edge_permutation = None

    def __init__(self, whole):
        self.edges = whole.edge_index

    def sample_from_edges(self, index, neg_sampling=None):
        raise NotImplementedError

    def sample_from_nodes(self, index):
        is_kept = torch.isin(self.edges[1], index.node) & (torch.rand(self.edges.size(1)) < 0.7)
        edges = is_kept.nonzero()[:, 0]
        nodes, (rows, columns) = self.edges[:, edges].unique(return_inverse=True)
        return SamplerOutput(nodes, rows, columns, edges, metadata=(index.input_id, index.time))


with scenario("DataLoader") as seen:
    model = GCNConv(FEATURES, 1)
    loader = DataLoader([graph(20 + number) for number in range(32)], 8, shuffle=True, num_workers=2)
    seen.fit(
        model,
        loader,
        lambda batch: global_mean_pool(model(batch.x, batch.edge_index), batch.batch).square().mean(),
    )
    seen.keep("graphs", next(iter(loader)).to_data_list())


def train_on_nodes(name, **options):
    with scenario(name) as seen:
        model, whole = GCNConv(FEATURES, 1), graph(256)
        loader = NodeLoader(
            whole, RandomInEdges(whole), batch_size=64, shuffle=True, num_workers=2, **options
        )
        next(iter(loader))  # an abandoned epoch
        seen.fit(
            model, loader, lambda batch: (model(batch.x, batch.edge_index)[:, 0] - batch.y).square().mean()
        )


train_on_nodes("NodeLoader", filter_per_worker=True)
train_on_nodes("filtered in the trainer", filter_per_worker=False)
train_on_nodes("persistent", filter_per_worker=False, persistent_workers=True)
