"""From HIR to a cubin: MLIR, NVVM IR, libNVVM and ptxas."""
