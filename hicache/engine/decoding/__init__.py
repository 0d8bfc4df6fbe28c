"""From logits to a reply: sampling, grammars, speculation and text."""
