"""`falchion bench`. Only `cases`, `epilogues`, `timing`, `measure` and `host` need PyTorch."""
