"""Distil a ranker, joining each batch with the teacher's scores from a Parquet file."""

import kit

# isort: split
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "cause": "wrapped",
    "where": ["with_teacher_scores"],
    "fix": "Read the teacher's scores once instead of filtering the file for every batch.",
}
QUERIES = 100_000
SUBSET = 4096
CANDIDATES = 32
pa.set_cpu_count(1)
pa.set_io_thread_count(1)


def write(folder):
    rng = np.random.default_rng(0)
    np.save(folder / "queries.npy", rng.normal(size=(SUBSET, 128)).astype(np.float32))
    scores = {f"s{i}": rng.normal(size=QUERIES).astype(np.float32) for i in range(CANDIDATES)}
    pq.write_table(pa.table({"query": np.arange(QUERIES), **scores}), folder / "teacher.parquet")


def with_teacher_scores(loader, path):
    if kit.FIXED:
        teacher = pq.read_table(path).to_pandas().set_index("query")
    for ids, features in loader:
        ids = ids.tolist()
        if not kit.FIXED:
            table = pq.read_table(path, filters=[("query", "in", ids)])
            teacher = table.to_pandas().set_index("query")
        yield features, torch.tensor(teacher.loc[ids].to_numpy())


def main():
    torch.manual_seed(0)
    root = kit.data("distillation", write)
    ids = torch.randperm(QUERIES)[:SUBSET]
    queries = TensorDataset(ids, torch.from_numpy(np.load(root / "queries.npy")))
    loader = DataLoader(queries, batch_size=64, shuffle=True, num_workers=1)
    student = nn.Sequential(
        nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, CANDIDATES)
    )
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
    criterion = nn.KLDivLoss(reduction="batchmean")
    with kit.timed_loop():
        for features, scores in with_teacher_scores(loader, root / "teacher.parquet"):
            loss = criterion(student(features).log_softmax(1), scores.softmax(1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
