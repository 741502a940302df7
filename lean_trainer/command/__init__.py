"""`lean-train`: from a data file to an evaluated model, and its export."""
