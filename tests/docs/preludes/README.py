import numpy as np

feeds = dict(np.load("in.npz"))
