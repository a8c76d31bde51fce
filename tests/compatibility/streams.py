"""An iterable dataset whose order comes from its workers' global generators."""

import torch


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        share = torch.utils.data.get_worker_info().id
        return iter((torch.randperm(10) * 2 + share).tolist())
