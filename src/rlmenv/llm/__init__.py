"""This package holds one async chat protocol, `LLMClient`, and the models behind it.

`model_strings` turns a string such as `openai:NAME` into a client. A hosted client (`hosted`, `hosted_apis`) calls an
HTTP API. A local client (`local`) runs a model in this process, on the same token loop (`generation`) as training.
"""
