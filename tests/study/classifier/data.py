import numpy as np
import pandas as pd

RNG = np.random.default_rng(0)


FRAME = pd.DataFrame(RNG.normal(size=(40, 3)), columns=["a", "b", "c"]).assign(
    flag=lambda x: x.a > 0
)


LABELS = (FRAME.a > 0).astype(int)
