import numpy as np

x = np.ones((4, 3), np.float32)
gradient, shard = x[:2]
