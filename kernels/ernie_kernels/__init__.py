"""FlashMask attention, routed experts and fused layers as PyTorch ops: Triton on a GPU, C++ on a CPU."""
