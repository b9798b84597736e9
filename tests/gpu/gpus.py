"""What the tests on GPUs share."""

import copy

import torch


def keep_busy(seconds=0.2):
    """Puts about so much work on the current stream, and returns at once."""
    torch.cuda._sleep(int(seconds * 1.5e9))


def on_cpu(tree):
    """A copy of a tree, with its tensors on the CPU."""
    if isinstance(tree, dict):
        return {key: on_cpu(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [on_cpu(value) for value in tree]
    return tree.detach().to("cpu", copy=True) if torch.is_tensor(tree) else copy.copy(tree)


class Training:
    """A model of `width` squared weights in each of 4 layers, which trains on one fixed batch."""

    def __init__(self, seed, width=64, optimizer=torch.optim.AdamW, **options):
        torch.manual_seed(seed)
        layers = (torch.nn.Linear(width, width, device="cuda") for _ in range(4))
        self.model = torch.nn.Sequential(*layers)
        self.optimizer = optimizer(self.model.parameters(), **{"lr": 1e-2} | options)
        self.state = {"model": self.model, "optim": self.optimizer}
        self.batch = torch.arange(8 * width, device="cuda").sin().view(8, width)

    def step(self):
        self.optimizer.zero_grad(set_to_none=False)
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()

    def graphed_step(self):
        """Takes two steps, and returns a CUDA graph of one more."""
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self.step()
            self.step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.step()
        return graph

    def values(self):
        return on_cpu([self.model.state_dict(), self.optimizer.state_dict()["state"]])
