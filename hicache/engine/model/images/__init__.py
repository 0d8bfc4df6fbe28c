"""Images in prompts: reading them, a model's encoder for them, and their part in a step's forward."""
