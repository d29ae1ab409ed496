"""What every op and backend builds on: the op contract, axis labels, chips and errors."""
