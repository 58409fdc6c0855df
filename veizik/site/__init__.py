"""How veizik is set up here: its folders, config.toml, the policy and the system install."""
