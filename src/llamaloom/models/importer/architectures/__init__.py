"""One file for each architecture, whose `blueprint` reads a config.json. `plan` lists them."""
