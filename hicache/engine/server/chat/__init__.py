"""What a chat adds to plain text: tools in a prompt, and calls in a reply."""
