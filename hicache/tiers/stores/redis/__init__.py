"""The Redis store: its commands (`store`), over routes (`router`), pools (`server`) and sockets (`link`)."""
