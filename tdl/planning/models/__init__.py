"""What follows an observation and an action: the contract, and one file for each kind."""
