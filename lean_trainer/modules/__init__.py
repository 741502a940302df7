"""Reading a model's modules, and changing them for a while."""
