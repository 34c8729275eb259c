"""Keep a long run or a server on a CPU from filling its memory with oneDNN's kernels.

oneDNN computes PyTorch's matrix products in half precision, and this package's in float32. It compiles a kernel for
each new shape of a product, and almost every batch brings new shapes. By default, oneDNN and PyTorch each keep the last
1,024 kernels. Those and the gaps that they leave in the heap grow to more than a gigabyte.
"""

import os

# The kernels of one layer must fit, or each layer would compile them again. 64 are too few for a batch of 16 rows.
_KERNELS_TO_KEEP = 256

_PYTORCH_VARIABLE = "LRU_CACHE_CAPACITY"
# ONEDNN_PRIMITIVE_CACHE_CAPACITY overrides this older name, so a user's own value applies under either name.
_ONEDNN_VARIABLE = "DNNL_PRIMITIVE_CACHE_CAPACITY"
CAPACITY_VARIABLES = (_PYTORCH_VARIABLE, _ONEDNN_VARIABLE)


def limit_kernel_caches() -> None:
    """Set the capacity of each cache, unless the user has. It is read only once, at the first matrix product."""
    for variable in CAPACITY_VARIABLES:
        os.environ.setdefault(variable, str(_KERNELS_TO_KEEP))
