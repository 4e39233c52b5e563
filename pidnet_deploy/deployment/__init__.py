"""`pidnet-deploy`: building engines, and selecting one by an accuracy budget or a latency limit."""
