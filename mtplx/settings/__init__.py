"""Settings, from what the user gives to the options of one generation.

`schema` declares every setting. `sources` reads them from flags, variables, requests and Python,
and `config_file` from the config file. `precedence` merges those sources, and `resolve` fills in
the tuned profile and the model's defaults.
"""
