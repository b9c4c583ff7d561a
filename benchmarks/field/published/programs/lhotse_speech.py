"""lhotse's bucketing sampler, with features made on the fly from FLAC. lhotse ships no loop."""

import exam
import lhotse
import numpy as np
import soundfile
import torch
from lhotse import dataset

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["lhotse_speech.py:train"],
    "step": ["lhotse_speech.py:train:loss"],
    "loading": ["lhotse_speech.py:train:in loader"],
}


def write(folder):
    rng, cuts = np.random.default_rng(0), []
    for number, text in enumerate(exam.texts(200, 8)):
        path = folder / f"{number}.flac"
        soundfile.write(path, rng.normal(0, 0.05, 1600 * rng.integers(20, 100)), 16000)
        cut = lhotse.Recording.from_file(path).to_cut()
        cut.supervisions = [
            lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=text)
        ]
        cuts.append(cut)
    lhotse.CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")


def train(model, loader, optimizer):
    for epoch in range(4):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss = model(batch["inputs"].transpose(1, 2)).square().mean()
            loss.backward()
            optimizer.step()


cuts = lhotse.load_manifest_lazy(exam.data("lhotse", write) / "cuts.jsonl.gz")
exam.seed()
speech = dataset.K2SpeechRecognitionDataset(
    input_strategy=dataset.OnTheFlyFeatures(lhotse.Fbank()),
    input_transforms=[dataset.SpecAugment()],
)
sampler = dataset.DynamicBucketingSampler(cuts, max_duration=50, num_buckets=4, shuffle=True)
loader = torch.utils.data.DataLoader(speech, sampler=sampler, batch_size=None)
model = torch.nn.Sequential(
    torch.nn.Conv1d(80, 128, 5, stride=2), torch.nn.ReLU(), torch.nn.Conv1d(128, 32, 5)
)
train(model, loader, torch.optim.Adam(model.parameters()))
exam.result(model.parameters())
