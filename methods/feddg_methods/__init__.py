"""The built-in methods, weightings and stages. They use the public API alone, as a plugin does."""
