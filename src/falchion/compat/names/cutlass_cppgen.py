from falchion.compat import modules

modules.register(replacing=__name__)
