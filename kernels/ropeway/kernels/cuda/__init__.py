"""The GPU back end, in Triton.

Nothing here waits for the device, and no grid or buffer depends on a tensor's values, so a CUDA graph can capture it
all. Arguments that change with the batch are kept out of Triton's specialisation, so no new batch compiles a kernel.
Every launch turns off automatic fused multiply-adds, so that a value rounds alike wherever it is computed.
"""
