"""`pidnet-deploy`: building every engine, and selecting the fastest inside an accuracy budget."""
