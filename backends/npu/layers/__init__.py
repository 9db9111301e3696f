"""One module per layer, each of which registers its ops with `NpuLayers`."""
