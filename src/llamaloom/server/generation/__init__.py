"""What OpenAI's and Anthropic's generating routes share."""
