"""What keeps one client from stalling, starving or swelling the server. docs/server.md lists each limit."""
