"""This package puts an RLM behind OpenAI's chat API: `request` makes the task, and `endpoint` sends the reply."""
