import numpy as np
import torch

data = np.load("data.npz")
batches = [(data["input_ids"], data["attention_mask"], data["labels"])] * 2
validation_feed = dict(data)
module, example, shapes = torch.nn.Linear(4, 2), (torch.ones(3, 4),), ({0: "batch"},)
