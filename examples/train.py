"""A small PyTorch training loop that can be killed at any point and run again.

    python examples/train.py [CHECKPOINT]

It was written for a DataLoader: the import of `Loader` is the one changed line. The lines marked `resume` add
what a DataLoader cannot do.
"""

import os
import sys
from pathlib import Path

import torch

from headrace.nodes import Loader as DataLoader  # was: from torch.utils.data import DataLoader

EPOCHS = 3


class Spirals(torch.utils.data.Dataset):
    """Points on three spiral arms, with fresh noise each time that one is read."""

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        arm, radius = index % 3, index / len(self)
        angle = torch.tensor(4 * radius + arm * 2 * torch.pi / 3)
        return radius * torch.stack([angle.cos(), angle.sin()]) + 0.02 * torch.randn(2), arm


def main(checkpoint=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    loader = DataLoader(Spirals(), batch_size=50, shuffle=True, num_workers=2)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}  # resume
    if checkpoint and Path(checkpoint).exists():  # resume
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for epoch in range(loader.epoch, EPOCHS):  # resume: was range(EPOCHS)
        for step, (points, arms) in enumerate(loader, 1):
            loss = torch.nn.functional.cross_entropy(model(points), arms)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if checkpoint and step % 25 == 0:  # resume
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
                os.replace(f"{checkpoint}.new", checkpoint)
        print(f"epoch {epoch} done", flush=True)

    print(f"sum of the weights: {sum(weights.sum().item() for weights in model.parameters())!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
