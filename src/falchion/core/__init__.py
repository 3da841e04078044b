"""Plain data that every other layer shares: types, tensors, graphs, problems, configs, errors."""
