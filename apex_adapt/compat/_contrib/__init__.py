"""The parts of `apex.contrib` that only old code wants. Each loads when its name is imported."""
