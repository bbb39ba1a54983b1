"""The protocol's messages, from tools/generate-python-messages."""
