"""hicache-serve: the engine behind the OpenAI API.

A request passes `guard` (who may call), `protocol` (what it may say), `service` (tokenizing and limits) and
`loop` (the engine's thread). Its outputs come back through `choices` (text) and `replies` (OpenAI's shapes).
On the way, `constraints` gets it a grammar, and `tools` writes its tools and reads their calls.
`limits` has what bounds each client: connections, quotas, and turns on the threads that tokenize.
"""
