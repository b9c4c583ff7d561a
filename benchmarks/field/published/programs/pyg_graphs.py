"""PyG's loader and a positional encoding, in the loop of its introduction. PyG ships no loop."""

import exam
import torch
from torch_geometric import datasets, loader, nn, transforms

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["pyg_graphs.py:train"],
    "step": ["pyg_graphs.py:train:loss"],
    "loading": ["pyg_graphs.py:train:in batches"],
}


def train(model, batches, optimizer):
    for _ in range(12):
        for batch in batches:
            optimizer.zero_grad()
            scores = nn.global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
            loss = torch.nn.functional.cross_entropy(scores, batch.y)
            loss.backward()
            optimizer.step()


exam.seed()
encode = transforms.AddRandomWalkPE(walk_length=16, attr_name=None)
graphs = datasets.FakeDataset(512, avg_num_nodes=80, num_channels=16, transform=encode)
model = nn.GIN(32, 64, num_layers=3, out_channels=10)
batches = loader.DataLoader(graphs, batch_size=32, shuffle=True)
train(model, batches, torch.optim.Adam(model.parameters()))
exam.result(model.parameters())
