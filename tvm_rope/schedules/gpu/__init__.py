"""Rules that cuda, rocm and vulkan share."""
