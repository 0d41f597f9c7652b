"""Making up inputs that a model accepts. The engine tries each candidate, and the runtime sees only the chosen ones."""
