"""`falchion bench`. `command`, `jobs`, `report`, `whole_models` and `workloads` import without PyTorch."""
