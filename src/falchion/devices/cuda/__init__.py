"""The GPU itself, through the driver API. Nothing here starts CUDA on import."""
