"""What the programs that talk to a running vscsid are made of."""
