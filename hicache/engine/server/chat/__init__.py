"""What a chat adds to plain text: messages and tools in a prompt, and thoughts and calls in a reply.

`families` has each model's forms as data. `template` writes them, and `parser` and `calls` read them.
"""
