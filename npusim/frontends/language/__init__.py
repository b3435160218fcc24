"""Language models from a Hugging Face config.json, on the core install."""
