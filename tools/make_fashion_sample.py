"""Rebuild the embedded sample: the first 400 training and 100 test images of each Fashion-MNIST class.

python tools/make_fashion_sample.py FOLDER_WITH_THE_FOUR_IDX_FILES
"""

import lzma
import sys

import numpy as np

from trainctl.data.datasets.fashion_mnist import FashionMNIST, FashionSample

train, test, classes = FashionMNIST(sys.argv[1]).read()
for split, (images, labels), count in (("train", train, 400), ("t10k", test, 100)):
    kept = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(len(classes))]))
    for kind, values in (("images-idx3", images[kept, :, :, 0]), ("labels-idx1", labels[kept])):
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        (FashionSample.root / f"{split}-{kind}-ubyte.xz").write_bytes(
            lzma.compress(header + values.tobytes(), preset=9)
        )
