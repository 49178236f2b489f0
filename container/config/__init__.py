"""The settings of `mainstay serve`, from flags, variables and secrets."""
