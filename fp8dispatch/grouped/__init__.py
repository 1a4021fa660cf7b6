"""The grouped GEMM of a mixture of experts: its checks, plans, operators and gradients."""
