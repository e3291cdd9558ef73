"""From messages to prompt tokens, through the model's Jinja chat template."""
